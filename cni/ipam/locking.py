"""One ADD or DEL at a time for each attachment, whether a launcher runs it or the server."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum

from cni import files
from cni.errors import CniError, Code
from cni.ipam import store
from cni.request import Request


class Layer(IntEnum):
    """Each has its own lock, since one can call the next by way of another program."""

    INTERFACE = 0
    DELEGATOR = 1
    IPAM = 2


@contextmanager
def attachment_locked(request: Request, layer: Layer) -> Iterator[None]:
    """Lock the request's attachment.

    The lock is beside host-local's stores. With another IPAM there is no lock.
    """
    with ExitStack() as stack:
        if uses_host_local(request, layer):
            directory = request.config["ipam"]["dataDir"].text(store.DEFAULT_DIRECTORY)
            where = (directory, request.network, request.sandbox_id)
            try:
                stack.enter_context(store.attachment_lock(*where, layer=layer))
            except OSError as error:
                # A full or read-only disk must not keep an endpoint alive.
                if request.command != "DEL" or error.errno in files.SHORTAGES:
                    raise
        # The runtime may have killed the launcher, and made its next call, before we got here.
        if request.caller and not request.caller.is_waiting():
            raise CniError(Code.TRY_AGAIN_LATER, "the launcher has gone")
        yield


def uses_host_local(request: Request, layer: Layer) -> bool:
    named = request.config["ipam"]["type"].value
    return layer is Layer.IPAM or named == "host-local" or (layer is Layer.DELEGATOR and not named)
