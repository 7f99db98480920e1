"""ADD's part in NetworkPolicy: it waits until the enforcer has the pod's rules in place.

The enforcer leaves a marker that outlives it. While the marker exists, no pod starts without the
enforcer's answer. The request and the answer are one line of JSON each.
"""

import json
import os
import sys
import zlib
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from cni import files, subnet_env
from cni.errors import CniError, Code
from cni.request import Request
from cni.result import IpConfig

if TYPE_CHECKING:
    import hns

ACL_PREFIX = "pyflannel-"  # Of the Id of each ACL that is ours.
PATIENCE_SECONDS = 20
RECORD_SUFFIX = ".json"

_LONGEST_LINE = 64 << 10
_LASTING_DIRECTORY = "/var/lib/cni"
_FIRST_PRIORITY = 200  # The lowest number that is known to work.


def directory(subnet_file: str) -> str:
    """Holds the marker, and the enforcer's record of each ADD."""
    return f"{os.path.splitext(subnet_file)[0]}.policy"


def address(subnet_file: str) -> str:
    stem = os.path.abspath(os.path.join(directory(subnet_file), "enforcer"))
    if sys.platform == "win32":
        from cni import pipe

        return pipe.address(stem)
    else:  # noqa: RET505  # mypy follows a platform check only through if and else.
        return f"{stem}.sock"


def markers(subnet_file: str) -> list[str]:
    """Linux empties /run at boot, and another flanneld may be ready before the enforcer is."""
    found, path = [os.path.join(directory(subnet_file), "on")], os.path.abspath(subnet_file)
    if sys.platform == "linux" and path.startswith(("/run/", "/var/run/")):
        digest = zlib.crc32(os.fsencode(path.removeprefix("/var")))
        found.append(f"{_LASTING_DIRECTORY}/network-policy-{digest:08x}")
    return found


def is_on(subnet_file: str) -> bool:
    return any(map(os.path.exists, markers(subnet_file)))


def enforcing_program(subnet_file: str) -> str:
    """The command that turned enforcement on, or an empty string if it is off."""
    return next(filter(None, map(files.read, markers(subnet_file))), b"").decode(errors="replace")


class Gate:
    """One attachment's way to the enforcer. It does nothing on a node where policy is off."""

    def __init__(self, request: Request) -> None:
        self._request = request
        # A library call with its own HNS client is not on the node, and keeps to its own paths.
        default = "" if request.hns_client else subnet_env.DEFAULT_PATH
        self._subnet_file = request.subnet_file or default
        attachment = f"{request.network}/{request.sandbox_id}/{request.owner.ifname}"
        self._record = f"{request.sandbox_id[:64]}-{zlib.crc32(os.fsencode(attachment)):08x}"

    def admit(self, ips: Iterable[IpConfig]) -> bool:
        """Wait for the pod's rules. Return whether a policy isolates it; that needs no `ips`."""
        if not self._subnet_file or self._request.is_workload or not is_on(self._subnet_file):
            return False
        args = self._request.args()
        namespace, name = args["K8S_POD_NAMESPACE"].text(), args["K8S_POD_NAME"].text()
        question = {
            "record": self._record,
            "pod": f"{namespace}/{name}" if namespace and name else "",
            "uid": args["K8S_POD_UID"].text(),
            "addresses": [str(ip.address.ip) for ip in ips],
        }
        try:
            answer = json.loads(_ask(address(self._subnet_file), encode(question)))
        except (OSError, ValueError) as error:
            program = enforcing_program(self._subnet_file)
            message = f"NetworkPolicy is on, and its enforcer does not answer ({error})"
            remedy = f"start `{program} --network-policy`, or `{program}` alone to turn policy off"
            raise CniError(Code.TRY_AGAIN_LATER, f"{message}; {remedy}") from error
        if problem := answer.get("error"):
            raise CniError(Code.TRY_AGAIN_LATER, f"NetworkPolicy is not in place: {problem}")
        return bool(answer["isIsolated"])

    def release(self) -> None:
        """Needs no enforcer, and cannot fail: the record also ends with its Pod."""
        if self._subnet_file and not self._request.is_workload:
            with suppress(OSError):
                os.unlink(os.path.join(directory(self._subnet_file), self._record + RECORD_SUFFIX))


def closed_acls() -> list["hns.Policy"]:
    """What an isolated pod's endpoint is created with, until the enforcer replaces them."""
    import hns

    block = {"Action": "Block", "RuleType": "Switch", "Priority": _FIRST_PRIORITY}
    return [
        hns.Policy("ACL", {"Id": f"{ACL_PREFIX}new-{way.lower()}", "Direction": way, **block})
        for way in ("In", "Out")
    ]


def encode(document: dict[str, Any]) -> bytes:
    return json.dumps(document).encode() + b"\n"


def receive(recv: Callable[[int], bytes]) -> bytes:
    line = b""
    while not line.endswith(b"\n"):
        if not (piece := recv(4096)):
            raise ConnectionError("the connection was closed")
        if len(line := line + piece) > _LONGEST_LINE:
            raise OSError(f"a message is longer than the limit of {_LONGEST_LINE:,} bytes")
    return line


def _ask(where: str, question: bytes) -> bytes:
    if sys.platform == "win32":
        from cni.pipe import Pipe

        with closing(Pipe.connect(where, PATIENCE_SECONDS)) as enforcer:
            enforcer.sendall(question)
            return receive(enforcer.recv)
    else:
        import socket

        with socket.socket(socket.AF_UNIX) as enforcer:
            enforcer.settimeout(PATIENCE_SECONDS)
            enforcer.connect(where)
            enforcer.sendall(b"\0" + question)  # The listener reads the first byte for itself.
            return receive(enforcer.recv)
