"""Echoes to a few peers, through the pod network and beside it, so that a dead tunnel shows."""

import logging
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from cni.config import Address
from flannel.clients import echo, workers
from flannel.clients.echo import Echo
from flannel.errors import TRANSIENT_ERRORS
from flannel.model.peers import PeerTable
from vxlan.peers import Peer

log = logging.getLogger(__name__)

MOST_PEERS = 16  # In each address family. In a large cluster, as many nodes probe this one.
PAUSE_SECONDS = 5.0
WAIT_SECONDS = 1.5
_SILENT_ROUNDS = 2  # A peer that has just joined may not know this node yet.
_SIZE = 68
_HYPER_V_MAC = bytes.fromhex("00155d")

Result = Literal["answered", "blocked", "unreachable", "unknown"]
RESULTS: tuple[Result, ...] = ("answered", "blocked", "unreachable", "unknown")


@dataclass
class _Path:
    """One peer in the sample, and what its echoes have shown."""

    peer: Peer
    result: Result = "unknown"
    has_answered: bool = False
    silent_rounds: int = 0

    @property
    def is_linux_vtep(self) -> bool:
        return bool(self.peer.mac) and not self.peer.mac.startswith(_HYPER_V_MAC)

    @property
    def target(self) -> Address:
        """A Linux VTEP's address, or else the pods' gateway."""
        return self.peer.subnet[0 if self.is_linux_vtep else 1]

    def note(self, *, target_answers: bool, host_answers: bool) -> None:
        if target_answers:
            self.result, self.has_answered, self.silent_rounds = "answered", True, 0
            return
        self.silent_rounds += 1
        if self.silent_rounds < _SILENT_ROUNDS:
            return
        # A gateway exists only once a pod does, and Windows need not answer or hear at all.
        must_answer = self.is_linux_vtep and sys.platform == "linux"
        if self.result == "unreachable" and host_answers:
            self.has_answered = False  # It has started again, perhaps with no pod.
        if must_answer or self.has_answered:
            self.result = "blocked" if host_answers else "unreachable"
        else:
            self.result = "unknown"


class PeerProbe:
    """Probes a random sample of the programmed peers. A peer stays in it until its lease changes.

    `on_round` gets a problem if no peer answers through the tunnel while some do beside it.
    """

    def __init__(self, tables: list[PeerTable], on_round: Callable[[str], None]) -> None:
        self._on_round = on_round
        self._samples: dict[PeerTable, dict[str, _Path]] = {table: {} for table in tables}
        self.results: dict[tuple[str, int], Result] = {}  # By node and address family.

    @contextmanager
    def running(self, on_failure: Callable[[BaseException], None]) -> Iterator[None]:
        worker = workers.Worker("peer probe", self._probe_forever, on_failure=on_failure)
        worker.start()
        try:
            yield
        finally:
            workers.end([worker], 2 * WAIT_SECONDS)

    def probe(self) -> None:
        self._samples = {table: _refilled(held, table) for table, held in self._samples.items()}
        paths = [each for sample in self._samples.values() for each in sample.items()]
        addresses = {each for _, path in paths for each in (path.target, path.peer.public_ip)}
        replies = echo.exchange([Echo(each, _SIZE) for each in addresses], WAIT_SECONDS)
        answered = {each.address for each in replies}
        for node, path in paths:
            was_failing, host = path.result in ("blocked", "unreachable"), path.peer.public_ip
            path.note(target_answers=path.target in answered, host_answers=host in answered)
            if path.result in ("blocked", "unreachable") and not was_failing:
                log.warning("peer %s is %s: no answer from %s", node, path.result, path.target)
            elif path.result == "answered" and was_failing:
                log.info("peer %s answers again", node)
        self.results = {(node, path.target.version): path.result for node, path in paths}
        self._on_round(next(filter(None, map(_problem, self._samples.values())), ""))

    def _probe_forever(self) -> None:
        failure = ""
        while True:
            workers.sleep(PAUSE_SECONDS)
            try:
                self.probe()
            except TRANSIENT_ERRORS as error:
                self.results = {}
                self._on_round("")
                if failure != (failure := str(error)):
                    log.warning("cannot probe peers: %s", error)


def _refilled(sample: dict[str, _Path], table: PeerTable) -> dict[str, _Path]:
    kept = {node: path for node, path in sample.items() if table.programmed_peer(node) == path.peer}
    if len(kept) < min(MOST_PEERS, len(table.programmed)):
        others = list(table.programmed.copy() - kept.keys())  # Another thread changes the table.
        for node in random.sample(others, min(MOST_PEERS - len(kept), len(others))):
            if peer := table.programmed_peer(node):
                kept[node] = _Path(peer)
    return kept


def _problem(sample: dict[str, _Path]) -> str:
    """While any peer answers, the fault is more likely that of the silent one."""
    results = {path.result for path in sample.values()}
    if "blocked" in results and "answered" not in results:
        return "peers answer at their own addresses, and none through the pod network"
    return ""
