"""The Linux kernel's side of the pod network: VTEP, peers, bridge, veth pairs and NAT."""

__all__: list[str] = []
