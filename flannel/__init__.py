"""The cluster's side of the pod network: leases, the daemon that follows them, and the commands."""

__all__: list[str] = []
