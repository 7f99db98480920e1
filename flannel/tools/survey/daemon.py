"""The daemon's status document, and whether the daemon is running."""

from typing import Any, NamedTuple

from cni import daemon_status, files, text
from cni.config import Address, Field
from flannel.errors import FlannelError
from flannel.inputs.reading import reading
from flannel.model.faults import FaultKind


class ReportedFault(NamedTuple):
    kind: FaultKind | None  # None if the document names no kind that we know.
    text: str


class DaemonStatus(NamedTuple):
    """What the daemon last reported. With no document, it is not running and all is empty."""

    document: dict[str, Any]
    is_running: bool
    is_ready: bool
    error: str
    node: str
    address: Address | None
    flags: dict[str, Any]
    net_conf: dict[str, Any]
    pending: list[str]
    faults: dict[str, ReportedFault]
    lost_pods: dict[str, str]
    old_nat_pods: dict[str, str]  # Each pod, with how its list differs.

    @property
    def summary(self) -> str:
        state = "ready" if self.is_ready else "not ready" if self.is_running else "not running"
        return state + (f": {self.error}" if self.error else "")


def read(subnet_file: str) -> DaemonStatus:
    path = daemon_status.path_beside(subnet_file)
    try:
        with reading(path):
            if (content := files.read(path)) is None:
                raise FlannelError(
                    f"there is no {path}: our flanneld has not run with this --subnet-file"
                )
            is_running = files.is_locked(daemon_status.lock_beside(subnet_file))
            return _parsed(Field(text.parse_json(content, path)), is_running)
    except FlannelError as error:
        return _parsed(Field({}), is_running=False)._replace(error=str(error))


def _kind(value: object) -> FaultKind | None:
    return next((kind for kind in FaultKind if kind.value == value), None)


def _parsed(document: Field, is_running: bool) -> DaemonStatus:
    settings, peers = document["settings"], document["peers"]
    kinds = peers["faultKinds"].mapping()
    return DaemonStatus(
        document=document.mapping(),
        is_running=is_running,
        is_ready=is_running and document["ready"].flag(),
        error=document["error"].text(),
        node=document["node"].text(),
        address=document["address"].optional_address(),
        flags=settings["flags"].mapping(),
        net_conf=settings["netConf"].mapping(),
        pending=peers["pendingNodes"].texts(),
        faults={
            name: ReportedFault(_kind(kinds.get(name)), str(why))
            for name, why in peers["faults"].mapping().items()
        },
        lost_pods={pod: str(address) for pod, address in document["lostPods"].mapping().items()},
        old_nat_pods={pod: str(how) for pod, how in document["oldNatPods"].mapping().items()},
    )
