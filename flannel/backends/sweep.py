"""The daemon's sweep for pods that ended with no DEL, since containerd never sends GC."""

import logging
import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress

import hns
from cni import leaks, runtime_cache, saved_config
from cni.errors import CniError
from cni.ipam import known_stores
from cni.ipam.known_stores import Location
from cni.leaks import traces
from cni.leaks.ledger import Ledger
from cni.leaks.traces import Holder
from flannel.clients import workers
from flannel.model.options import Options

log = logging.getLogger(__name__)

_FAILURES = (CniError, OSError)


class Sweeper:
    """Removes a pod after two sweeps in a row have found it dead.

    One sweep would do for our plugins, which hold the attachment's lock. Go's take no lock.
    """

    def __init__(self, options: Options, client: hns.Client | None, *networks: str) -> None:
        self._options, self._networks, self._system = options, networks, leaks.system(client)
        self._swept_at: float | None = None
        self._dead_since: dict[tuple[Location, str, frozenset[object]], float] = {}
        self._leaked = self._freed = 0
        self._lost: dict[str, set[str]] = {}  # Containers, by network.

    def counts(self) -> dict[str, int]:
        """Addresses that dead pods hold, or held. A lost pod is one that Kubernetes still has."""
        lost = sum(map(len, self._lost.values()))
        return {"leaked": self._leaked, "freed": self._freed, "lost": lost}

    def is_due(self) -> bool:
        seconds = self._options.sweep_interval
        if not seconds:
            return False
        return self._swept_at is None or time.monotonic() - self._swept_at >= seconds

    def sweep_forever(self) -> Iterator[bool]:
        """For a thread of its own, where a slow sweep holds up no repair. It reports no drift."""
        while True:
            if self.is_due():
                self.sweep()
            workers.sleep(self._options.sweep_interval or 3600)
            yield False

    def sweep(self) -> list[tuple[Location, Holder]] | None:
        """Returns the dead pods that it found, removed or not. None if it could not look."""
        self._swept_at = now = time.monotonic()
        earlier, self._dead_since = self._dead_since, {}
        found, is_complete, freed_before = [], True, self._freed
        try:
            options = self._options
            every = locations(options.subnet_file, options.ipam_dir, self._networks)
        except _FAILURES as error:
            log.warning("cannot look for leaked addresses: %s", error)
            return None
        for location in every:
            ledger, due = Ledger(location, self._system), []
            try:
                for pod in ledger.leaked():
                    found.append((location, pod))
                    key = (location, pod.container, frozenset[object](pod.reservations))
                    since = self._dead_since[key] = earlier.get(key, now)
                    if now - since >= self._options.sweep_interval:
                        due.append(pod)
                for pod in ledger.remove(due):
                    freed = " and ".join(map(str, pod.reservations)) or "the files"
                    log.info("freed %s, which %s held", freed, pod.container)
                    self._freed += len(pod.reservations)
            except _FAILURES as error:
                log.warning("cannot look for leaked addresses in %s: %s", location.store, error)
                is_complete = False
        self._leaked = sum(len(pod.reservations) for _, pod in found) - (self._freed - freed_before)
        self._note_lost(found)
        return found if is_complete else None

    def _note_lost(self, dead: list[tuple[Location, Holder]]) -> None:
        """The runtime keeps its record of a pod until the DEL, also once we have removed ours."""
        with suppress(OSError):
            lost = {
                network: containers & runtime_cache.attachments(network).keys()
                for network, containers in self._lost.items()
                if containers
            }
            for location, pod in dead:
                if pod.cached.pod:
                    lost.setdefault(location.network, set()).add(pod.container)
            self._lost = lost


def locations(subnet_file: str, data_directory: str, networks: Collection[str]) -> list[Location]:
    """The stores whose pods this process can see: these networks', and those that ADDs named."""
    default = os.path.abspath(saved_config.DEFAULT_DIRECTORY)
    noted = known_stores.read(subnet_file)
    found = {each._replace(saved_directory=each.saved_directory or default) for each in noted}
    found |= {Location(name, os.path.abspath(data_directory), default) for name in networks}
    for directory in {default, *(each.saved_directory for each in found)}:
        found |= traces.saved_locations(directory)
    # A container may have the saved configs and not the store, or the store and not the pods.
    present = (each for each in found if os.path.isdir(each.data_directory))
    return sorted(each for each in present if known_stores.is_attached_here(each) is not False)
