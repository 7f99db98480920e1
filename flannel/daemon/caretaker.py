"""Repair after a restart, until the store has given this node's lease."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from cni import daemon_status, files, subnet_env, text
from cni.cleanup import attempt_all
from cni.config import Field
from cni.errors import CniError
from flannel.clients import workers
from flannel.clients.retries import Retries
from flannel.errors import TRANSIENT_ERRORS
from flannel.model import netconf
from flannel.model.netconf import NetConf
from flannel.model.options import Options

log = logging.getLogger(__name__)

_HEAD_START_SECONDS = 1  # For the store. As a rule it answers, and nothing is done here.
_TICK_SECONDS = 0.25
_RESYNC_SECONDS = 10


def last_configs(subnet_file: str) -> list[NetConf]:
    """The settings of the last daemon, from its status document. Empty if there are none."""
    path = daemon_status.path_beside(subnet_file)
    with suppress(OSError, CniError):
        document = Field(text.parse_json(files.read(path) or b"", path))
        return netconf.parse(document["settings"]["netConf"], windows=sys.platform == "win32")
    return []


class Caretaker:
    """Keeps a Linux node's network as the last daemon, ours or Go's, left it.

    subnet.env says which subnet that is. A reboot removes the file together with the network. On
    Windows the file outlives both a reboot and the lease, so there nothing is done without a lease.
    """

    def __init__(
        self,
        configs: Callable[[], list[NetConf]],
        options: Options,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._configs = configs
        self._has_drifted = threading.Event()
        self._repairing = threading.Lock()
        self._repairs: dict[int, Callable[[NetConf], None]] = {}  # By family.
        self._watches: list[Iterator[bool]] = []
        with suppress(*TRANSIENT_ERRORS):
            self._inherit(options)
        worker = partial(workers.Worker, on_failure=on_failure)
        self._workers = [worker("caretaker", self._run)] if self._repairs else []
        self._workers += [worker("drift", partial(self._relay, each)) for each in self._watches]
        for each in self._workers:
            each.start()

    def stop(self) -> None:
        """Returns once no repair is under way."""
        for worker in self._workers:
            worker.cancel()
        with self._repairing:
            self._repairs, self._watches = {}, []

    def close(self) -> None:
        """Wait briefly for the threads to end."""
        workers.end(self._workers)

    def _inherit(self, options: Options) -> None:
        if sys.platform == "linux":
            from flannel.backends.linux.inherited import InheritedNetwork

            previous = subnet_env.load(options.subnet_file)
            for config in self._configs():
                for subnet in previous.subnets:
                    if config.network in previous.networks and config.is_leasable(subnet):
                        network = InheritedNetwork(config, options, subnet)
                        self._repairs[subnet.version] = network.repair
                        self._watches += network.watches()

    def _run(self) -> None:
        workers.sleep(_HEAD_START_SECONDS)
        log.info("keeping the network as it is until the store gives this node's lease")
        retries, due, repaired = Retries(), 0.0, None
        while True:
            configs = self._configs()
            if self._has_drifted.is_set() or time.monotonic() >= due or configs != repaired:
                self._has_drifted.clear()
                repaired, due = configs, time.monotonic() + _RESYNC_SECONDS
                try:
                    self._repair(configs)
                except TRANSIENT_ERRORS as error:
                    due = time.monotonic() + retries.failed(error)
                else:
                    retries.succeeded()
            workers.sleep(_TICK_SECONDS)

    def _repair(self, configs: list[NetConf]) -> None:
        with self._repairing:
            repairs = self._repairs
            known = (each for each in configs if each.network.version in repairs)
            attempt_all(partial(repairs[each.network.version], each) for each in known)

    def _relay(self, drift: Iterator[bool]) -> None:
        workers.sleep(_HEAD_START_SECONDS)
        for has_drifted in drift:
            workers.checkpoint()
            if has_drifted:
                self._has_drifted.set()
