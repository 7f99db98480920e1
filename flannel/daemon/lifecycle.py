"""A node's daemon, from its lock to its last pass, for flanneld and for other agents."""

import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import hns
from cni import daemon_status, files
from cni.config import Address, Field
from flannel.backends import underlay
from flannel.backends.interface import Backend
from flannel.build import build_id
from flannel.clients.follower import Follower
from flannel.clients.retries import Retries
from flannel.daemon.caretaker import Caretaker, last_configs
from flannel.daemon.family import Family
from flannel.daemon.health import Health
from flannel.daemon.live_config import LiveConfig
from flannel.daemon.loop import Agent, Stopped
from flannel.daemon.monitoring import monitoring
from flannel.daemon.reconcile import Reconciler
from flannel.errors import TRANSIENT_ERRORS, FatalError, SetupError
from flannel.inputs.reading import reading
from flannel.model import netconf, settings
from flannel.model.lease import Lease
from flannel.model.netconf import NetConf
from flannel.model.options import Options
from flannel.stores.interface import Store
from vxlan import exclusion

log = logging.getLogger(__name__)

_T = TypeVar("_T")
_LOCK_SECONDS = 1  # `pyflannel status` takes the lock for an instant.


def run(
    store: Store,
    node: str,
    net_conf: Mapping[str, Any],
    options: Options | None = None,
    stop: threading.Event | None = None,
    *,
    hns_client: hns.Client | None = None,
) -> None:
    """Do all that flanneld does, with this store, until `stop` is set. That removes nothing.

    With `hns_client`, the node is a Windows node behind that client, on any operating system.
    """
    options, is_windows = options or Options(), sys.platform == "win32"
    if hns_client and options.serve_cni and not is_windows:
        raise SetupError("serve_cni would attach pods to this Linux host, and not by hns_client")
    with reading("net_conf"):
        configs = netconf.parse(Field(dict(net_conf)), windows=is_windows or bool(hns_client))
    with started(options, stop or threading.Event(), hns_client=hns_client) as daemon:
        daemon.serve(store, node, configs)


@contextmanager
def started(
    options: Options,
    stop: threading.Event,
    flags: Mapping[str, Any] | None = None,
    hns_client: hns.Client | None = None,
) -> Iterator["Daemon"]:
    """Holds the node's lock, answers probes, and leaves the reason for ending in the status.

    `flags` go into the status too, for `pyflannel doctor`.
    """
    with ExitStack() as stack:
        _lock(stack, options.subnet_file)
        metrics = None
        if options.healthz_port:  # Otherwise nobody could read them, and they take 4 MiB.
            from flannel.daemon.metrics import Metrics

            metrics = Metrics(options)
        earlier = last_configs(options.subnet_file)  # Before the status is written anew.
        health = Health(daemon_status.path_beside(options.subnet_file), metrics)
        ending = "stopped"
        try:
            health.describe("flags", flags or {"ipam-dir": os.path.abspath(options.ipam_dir)})
            if metrics:
                from flannel.daemon import health_port

                where = (options.healthz_ip, options.healthz_port)
                stack.enter_context(health_port.serving(health, metrics, *where))
            if options.serve_cni:
                _serve_plugins(stack, options.subnet_file)
            with (
                suppress(Stopped),
                closing(Daemon(options, stop, health, hns_client, earlier)) as daemon,
            ):
                yield daemon
        except Exception as error:
            ending = (
                f"exited: {error if isinstance(error, SetupError | FatalError) else repr(error)}"
            )
            raise
        finally:
            health.report("exit", ending)


class Daemon:
    """A daemon that holds the node's lock. `serve` builds its backends and runs its loop."""

    def __init__(
        self,
        options: Options,
        stop: threading.Event,
        health: Health,
        hns_client: hns.Client | None = None,
        earlier_configs: Sequence[NetConf] = (),
    ) -> None:
        self.earlier_configs = list(earlier_configs)  # The last daemon's.
        self._claimed, self._claims = list[NetConf](), ExitStack()
        self._caretaker: Caretaker | None = None
        self._live: LiveConfig | None = None
        self._options, self._stop, self._health = options, stop, health
        self._on_store_problem = partial(health.report, "store")
        if hns_client is None and sys.platform == "win32":
            trace = log.info if options.hns_debug else None
            hns_client = hns.Client(trace=trace, timer=health.hns_call_returned)
        self._hns = hns_client
        host = underlay.windows_host(hns_client.host) if hns_client else underlay.this_host()
        self._host = host
        self._locators = {v: underlay.Locator(host, options, v) for v in (4, 6)}
        if hns_client:
            self._recover_link(hns_client)

    def report(self, source: str, problem: str) -> None:
        """Set the problem of a part that runs beside the loop; an empty one clears it."""
        self._health.report(source, problem)

    def fail(self, error: BaseException) -> None:
        """End the daemon, since this error has ended a part that runs beside the loop."""
        self._health.fail(error)

    def take_charge(self, configs: list[NetConf]) -> None:
        """Claim these networks, and keep them in repair until the node has its lease."""
        if configs == self._claimed:
            return
        self.close()
        self._claimed = configs
        self._health.describe("netConf", settings.net_conf(configs))
        if not self._hns:
            self._claims.enter_context(_alone_with(configs))
            caretaker = Caretaker(
                lambda: self._live.configs if self._live else configs, self._options, self.fail
            )
            self._caretaker = self._claims.enter_context(closing(caretaker))

    def close(self) -> None:
        self._claims.close()

    def locate(self, config: NetConf) -> underlay.Underlay:
        return self._locators[config.network.version].locate()

    def addresses(self) -> list[Address]:
        return [address for adapter in self._host.adapters() for address in adapter.addresses]

    def retry_until_answered(self, request: Callable[[], _T]) -> _T:
        """Ask the store something until it answers."""
        retries = Retries(self._on_store_problem)
        while True:
            try:
                answer = request()
            except SetupError:
                raise
            except TRANSIENT_ERRORS as error:
                if self._stop.wait(retries.failed(error)):
                    raise Stopped from error
                if self._health.failure:
                    raise self._health.failure from None
            else:
                retries.succeeded()
                return answer

    def serve(
        self, store: Store, node: str, configs: list[NetConf], live: LiveConfig | None = None
    ) -> None:
        self.take_charge(configs)
        self._live = live
        follower: Follower[Lease] = Follower(store.watch, self._on_store_problem)
        families = [
            Family(each, self._locators[each.network.version], self._backend(each, follower))
            for each in configs
        ]
        first, networks = configs[0], " and ".join(str(each.network) for each in configs)
        log.info("%s: %s by %s", node, networks, first.label())
        reconciler = Reconciler(node, store, families, self._options, live)
        if self._caretaker:
            reconciler.on_own_lease = self._caretaker.stop
        with monitoring(store, node, families, self._options, self._health):
            Agent(follower, reconciler, self._health, self._stop).run(_tell_systemd)

    def _backend(self, config: NetConf, follower: Follower[Lease]) -> Backend:
        if self._hns:
            from flannel.backends.windows import WindowsBackend

            return WindowsBackend(config, self._hns, self._options, follower.start)
        assert sys.platform == "linux"
        from flannel.backends.linux import LinuxBackend, warn_of_missing_modules

        warn_of_missing_modules()
        return LinuxBackend(config, self._options)

    def _recover_link(self, client: hns.Client) -> None:
        """After a restart during an outage, the host may lack its address, or its store's route."""
        from flannel.backends.windows.host_link import HostLink

        HostLink(client, self._options.subnet_file).recover(self._stop)


def _serve_plugins(stack: ExitStack, subnet_file: str) -> None:
    from cni.resident.server import serving

    try:
        stack.enter_context(serving(subnet_file, build_id()))
    except OSError as error:
        raise SetupError(str(error)) from error


def _lock(stack: ExitStack, subnet_file: str) -> None:
    path, deadline = daemon_status.lock_beside(subnet_file), time.monotonic() + _LOCK_SECONDS
    while True:
        try:
            files.make_directories(os.path.dirname(path))
            stack.enter_context(files.locked(path, wait=False))
            return
        except BlockingIOError as error:
            if time.monotonic() > deadline:
                raise SetupError(
                    f"another flanneld is running on this node: it holds {path}"
                ) from error
            time.sleep(0.05)
        except OSError as error:
            raise SetupError(f"cannot lock {path}: {error.strerror}") from error


@contextmanager
def _alone_with(configs: list[NetConf]) -> Iterator[None]:
    """Refuse a second daemon on these networks or VTEPs, even with another --subnet-file."""
    names = [str(each.network) for each in configs]
    names += [device for each in configs for device in each.linux_devices()]
    with ExitStack() as stack:
        if sys.platform == "linux":
            for name in names:
                try:
                    stack.enter_context(exclusion.held(name))
                except BlockingIOError as error:
                    raise SetupError(
                        f"another flanneld is running on this node: it has {name}"
                    ) from error
        yield


def _tell_systemd() -> None:
    if sys.platform == "linux" and (address := os.environ.get("NOTIFY_SOCKET")):
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notifier:
                notifier.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
        except OSError as error:
            log.warning("cannot tell systemd at %s: %s", address, error)
