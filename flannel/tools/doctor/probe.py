"""Real packets to peers: one beside the tunnel, and a small and a full-sized one through it.

If only the first is answered, the tunnel is blocked. If only the last is not, the path's MTU is
too small, and further rounds find the largest packet that passes.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from cni.config import Address
from flannel.clients import echo
from flannel.clients.echo import Echo
from flannel.errors import FlannelError
from flannel.inputs.reading import address_or_none
from flannel.model.netconf import NetConf
from flannel.tools.doctor.backends import checks_of
from flannel.tools.doctor.check import some
from flannel.tools.findings import Finding
from flannel.tools.survey import peers
from flannel.tools.survey.facts import if_known
from flannel.tools.survey.node import NodeSurvey
from flannel.tools.survey.peers import PeerState
from flannel.tools.survey.store import HYPER_V_MAC

MOST_PATHS = 32
SECONDS = 6.0

_SMALL = 68  # Every IPv4 link carries this.
_ROUND_SECONDS = 1.5
_SIZES_A_ROUND = 12

Outcome = Literal["ok", "unreachable", "blocked", "lost here", "MTU too small"]


@dataclass
class Path:
    """The path to one peer, and what the probes found on it."""

    peer: str
    host: Address
    target: Address
    mtu: int
    port: int  # Zero without a tunnel.
    must_answer: bool  # A Linux VTEP and a pod do; of other targets we do not know it.
    links: list[str]  # Those of this node that a probe passes.
    host_seconds: float | None = None
    seconds: float | None = None
    largest: int = 0
    account: str = ""  # How far an unanswered probe got, where that can be seen.
    is_lost_here: bool = False

    @property
    def outcome(self) -> Outcome:
        if self.is_lost_here:
            return "lost here"
        if not self.largest:
            return "unreachable" if self.host_seconds is None else "blocked"
        return "ok" if self.largest == self.mtu else "MTU too small"

    def to_json(self) -> dict[str, Any]:
        return {
            "peer": self.peer,
            "host": str(self.host),
            "target": str(self.target),
            "hostSeconds": self.host_seconds,
            "seconds": self.seconds,
            "largest": self.largest,
            "mtu": self.mtu,
            "outcome": self.outcome,
            "account": self.account,
        }


def plan(node: NodeSurvey, wanted: Sequence[str]) -> tuple[list[Path], int]:
    """To every programmed peer, or those wanted, by name or a pod's address; and how many more."""
    known = [each for each in peers.of(node) if each.state == "programmed"]
    chosen: list[tuple[PeerState, Address | None]] = [] if wanted else [(p, None) for p in known]
    for name in wanted:
        pod = address_or_none(name, 4) or address_or_none(name, 6)
        found = [(p, pod) for p in known if (pod in (p.subnet or ()) if pod else p.name == name)]
        if not found:
            raise FlannelError(f"--probe: {name!r} is no programmed peer, nor a pod on one")
        chosen += found
    return [path_to(node, *each) for each in chosen[:MOST_PATHS]], max(len(chosen) - MOST_PATHS, 0)


def send(paths: list[Path]) -> None:
    """Fill in what was answered, within SECONDS."""
    deadline = time.monotonic() + SECONDS
    first = {Echo(p.host, _SMALL) for p in paths}
    first |= {Echo(p.target, size) for p in paths for size in (_SMALL, p.mtu)}
    answered = echo.exchange(first, _ROUND_SECONDS)
    too_large = []
    for path in paths:
        path.host_seconds = answered.get(Echo(path.host, _SMALL))
        path.seconds = answered.get(Echo(path.target, _SMALL))
        path.largest = max((e.size for e in answered if e.address == path.target), default=0)
        if 0 < path.largest < path.mtu:
            too_large.append((path, path.mtu))
    while too_large and (left := deadline - time.monotonic()) > 0.1:
        too_large = _narrow(too_large, min(left, _ROUND_SECONDS * 2 / 3))


def findings(paths: list[Path], left_out: int) -> Iterator[Finding]:
    if lost := [path for path in paths if path.outcome == "lost here"]:
        cause = f"the probe of {_names(lost)} is lost on this node{_account(lost)}"
        yield Finding("fail", "probe-local", cause, "see the other findings of this node")
    for must_answer in (True, False):
        alike = [path for path in paths if path.must_answer == must_answer]
        for finding in _silences(alike):
            doubt = "; but they need not answer there, so try --probe with a pod's address"
            yield finding if must_answer else Finding("warn", *finding[1:3], finding.remedy + doubt)
    if narrow := [path for path in paths if path.outcome == "MTU too small"]:
        least = min(narrow, key=lambda path: path.largest)
        cause = f"packets of {least.mtu} bytes do not reach {_names(narrow)}; {least.largest} do"
        setting = f"Backend.MTU to {least.largest + 50}"
        setting = setting if least.port else f"the interface's MTU to {least.largest}"
        remedy = f"raise the path's MTU; or set {setting}, and restart flanneld and the pods"
        yield Finding("fail", "probe-mtu", cause, remedy)
    if fine := [path for path in paths if path.outcome == "ok"]:
        yield Finding("ok", "probe", f"full-sized packets reach {_names(fine)}")
    if left_out:
        yield Finding("not checked", "probe", f"{left_out} more peers", "name them after --probe")
    if not paths:
        yield Finding("not checked", "probe", "this node has no programmed peer")


def path_to(node: NodeSurvey, peer: PeerState, pod: Address | None = None) -> Path:
    subnet, host = peer.subnet, peer.public_ip
    assert subnet is not None
    assert host is not None
    config = next(each for each in node.configs if each.network.version == subnet.version)
    windows = if_known(lambda: node.windows_nodes)
    is_windows = peer.name in (windows or ()) or peer.mac.startswith(HYPER_V_MAC)
    target = checks_of(node, config).probe_target(subnet, is_windows=is_windows)
    own, port = node.underlay(config), _port(node, config)
    return Path(
        peer=peer.name or str(subnet),
        host=host,
        target=pod or target.address,
        mtu=target.mtu,
        port=port,
        must_answer=pod is not None or target.must_answer,
        links=[config.name, own.name] if port and peer.is_tunnelled else [own.name],
    )


def _port(node: NodeSurvey, config: NetConf) -> int:
    device = node.device(config)
    return device.port if device else 0


def _narrow(too_large: list[tuple[Path, int]], seconds: float) -> list[tuple[Path, int]]:
    """Try sizes between each path's largest and the least that is known to be too large."""
    tries = [
        (path, bound, range(path.largest + 1, bound, -((path.largest - bound) // _SIZES_A_ROUND)))
        for path, bound in too_large
    ]
    answered = echo.exchange({Echo(p.target, s) for p, _, sizes in tries for s in sizes}, seconds)
    left = []
    for path, bound, sizes in tries:
        path.largest = max([path.largest, *(s for s in sizes if Echo(path.target, s) in answered)])
        bound = min([bound, *(size for size in sizes if size > path.largest)])
        if bound > path.largest + 1:
            left.append((path, bound))
    return left


def _silences(paths: list[Path]) -> Iterator[Finding]:
    port = paths[0].port if paths else 0
    opening = (
        f"open UDP {port} both ways, on the nodes and between them; give all the same Backend.Port"
        if port
        else "let the LAN carry pod addresses; on AWS, turn off source/destination checks"
    )
    way = f"through the tunnel (UDP {port})" if port else "at a pod address"
    if silent := [path for path in paths if path.outcome == "unreachable"]:
        cause = f"no answer from {_names(silent)}, at the node's address or {way}"
        remedy = "see that they are up, and that this node's network reaches them"
        yield Finding("fail", "probe-unreachable", cause + _account(silent), remedy)
    if blocked := [path for path in paths if path.outcome == "blocked"]:
        cause = f"an answer from {_names(blocked)} at the node's address, but none {way}"
        remedy = f"run `pyflannel doctor` there; if that finds nothing, {opening}"
        yield Finding("fail", "probe-blocked", cause + _account(blocked), remedy)


def _account(paths: list[Path]) -> str:
    """The first stands for all."""
    first = paths[0]
    return f"; for {first.peer}, {first.account}" if first.account else ""


def _names(paths: list[Path]) -> str:
    return some(list(dict.fromkeys(path.peer for path in paths)))
