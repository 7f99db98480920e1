"""Telling dead pods from live ones, and removing the dead whole."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Literal, Protocol

from cni.cleanup import attempt_all
from cni.config import Address
from cni.ipam import locking, store
from cni.ipam.known_stores import Location
from cni.leaks import traces
from cni.leaks.traces import Holder

State = Literal["live", "leaked", "in progress", "unknown"]

_BATCH_SIZE = 64  # Each lock is an open file.


class System(Protocol):
    """What the operating system knows of pods: veths on Linux, endpoints on Windows."""

    def states(self, network: str, holders: list[Holder]) -> dict[str, State]:
        """Each container's state now. "leaked" means that it certainly has no interface."""

    def clear(self, network: str, pod: Holder) -> None:
        """Remove what the OS still has of a dead pod."""


class Ledger:
    """The pods of one store. Whatever removes a dead pod does it through this class."""

    def __init__(self, location: Location, system: System) -> None:
        self.location, self._system = location, system

    def survey(self) -> list[tuple[Holder, State]]:
        found = self._read_states()
        suspects = [holder.container for holder, state in found if state != "live"]
        settled = [each for each in found if each[1] == "live"]
        for batch in _batches(suspects):
            with self._locked_states(batch) as judged:
                settled += judged
        return settled

    def leaked(self) -> list[Holder]:
        return [holder for holder, state in self.survey() if state == "leaked"]

    def remove(self, pods: Collection[Holder]) -> list[Holder]:
        """Remove those that are still leaked, with the same reservations, and return them.

        Go's plugins take no lock, so first give one of their ADDs time to finish.
        """
        expected = {pod.container: pod.reservations for pod in pods}
        removed: list[Holder] = []

        def remove_batch(containers: list[str]) -> None:
            with self._locked_states(containers) as judged:
                attempt_all(
                    partial(self._remove, pod, removed)
                    for pod, state in judged
                    if state == "leaked" and pod.reservations == expected[pod.container]
                )

        attempt_all(partial(remove_batch, batch) for batch in _batches(list(expected)))
        return removed

    def collect(self, kept: Collection[str], in_use: Collection[Address]) -> None:
        """Remove the pods that the runtime no longer knows, unless their addresses are in use."""
        attempt_all(
            partial(self._remove, pod, [])
            for pod in traces.read(self.location)
            if pod.is_pod and pod.container not in kept
            if pod.reservations or pod.marked or pod.record  # Or it may be another network's.
            if not any(address in in_use for address in pod.reservations)
        )

    def age(self, pod: Holder) -> float:
        """Seconds since the pod's ADD last wrote. A time in the future counts as past."""
        held, ages = store.Store(self.location.store), []
        for path in (pod.record_path, *map(held.path, pod.reservations)):
            with suppress(FileNotFoundError):
                ages.append(abs(time.time() - os.path.getmtime(path)))
        return min(ages, default=float("inf"))

    def _remove(self, pod: Holder, removed: list[Holder]) -> None:
        """Remove a dead pod. Its files go last, so the next sweep can finish the job."""
        self._system.clear(self.location.network, pod)
        traces.remove(self.location, pod)
        removed.append(pod)

    def _read_states(self) -> list[tuple[Holder, State]]:
        holders = traces.read(self.location)
        states = self._system.states(self.location.network, holders) if holders else {}
        for holder in holders:
            if not holder.is_pod and states[holder.container] == "leaked":
                states[holder.container] = "unknown"
        return [(holder, states[holder.container]) for holder in holders]

    @contextmanager
    def _locked_states(self, containers: list[str]) -> Iterator[list[tuple[Holder, State]]]:
        """Lock these containers, and yield their states.

        Inside the block our plugins cannot touch them, except those that are "in progress".
        """
        where = (self.location.data_directory, self.location.network)
        with store.sweep_lock(*where), ExitStack() as locks:
            busy = {each for each in containers if not self._try_to_lock(locks, each)}
            # Only a look under the lock counts: an ADD may have finished since any earlier one.
            yield [
                (holder, "in progress" if holder.container in busy else state)
                for holder, state in self._read_states()
                if holder.container in containers
            ]

    def _try_to_lock(self, locks: ExitStack, container: str) -> bool:
        where = (self.location.data_directory, self.location.network, container)
        try:
            for layer in locking.Layer:
                locks.enter_context(store.attachment_lock(*where, wait=False, layer=layer))
        except BlockingIOError:
            return False
        return True


def _batches(containers: list[str]) -> Iterator[list[str]]:
    return (containers[at : at + _BATCH_SIZE] for at in range(0, len(containers), _BATCH_SIZE))
