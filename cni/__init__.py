"""The CNI protocol, and the flannel, win-bridge, win-overlay and host-local plugins."""

TYPE_CHECKING = False  # A Windows launcher imports this, and has no time for the typing module.
if TYPE_CHECKING:
    from cni.dispatch import Reply, run
    from cni.errors import Code

__all__ = ["Code", "Reply", "run"]


if not TYPE_CHECKING:  # To a type checker, this function would make every misspelt name valid.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'cni' has no attribute {name!r}")
        from cni import dispatch

        return getattr(dispatch, name)
