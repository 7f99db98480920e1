"""The flanneld command."""

import argparse
import logging
import logging.handlers
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Sequence
from functools import partial

from cni import daemon_status
from flannel import agent, netconf, probes, underlay
from flannel.cli import flags, use_utf8
from flannel.errors import SetupError
from flannel.follower import Follower
from flannel.health import Health
from flannel.host_process import in_sandbox
from flannel.lease import Backend, Store
from flannel.netconf import NetConf
from flannel.reconcile import Reconciler, Settings

log = logging.getLogger("flannel")

_LOG_BYTES, _OLD_LOGS = 10 * 2**20, 4
_LINK_SECONDS = 60


def main(argv: Sequence[str] | None = None) -> int:
    use_utf8()
    options = flags.parse(argv)
    try:
        _start_logging(None if options.register_service else options.log_file)
        if options.register_service or options.unregister_service or options.run_service:
            return _as_service(options)
    except SetupError as error:
        print(f"flanneld: {error}", file=sys.stderr)
        return 1
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform == "win32":  # What a HostProcess container is stopped with.
        signal.signal(signal.SIGBREAK, signal.default_int_handler)
    return _serve(options, threading.Event())


def _start_logging(path: str | None) -> None:
    handler: logging.Handler = logging.StreamHandler()
    try:
        if path:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            handler = logging.handlers.RotatingFileHandler(
                path, maxBytes=_LOG_BYTES, backupCount=_OLD_LOGS, encoding="utf-8"
            )
    except OSError as error:
        raise SetupError(f"cannot write the log {path}: {error.strerror}") from error
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", handlers=[handler])
    log.setLevel(logging.INFO)


def _as_service(options: argparse.Namespace) -> int:
    if sys.platform == "win32":
        from flannel.cli import service

        if options.register_service:
            netconf.load(options.net_config_path, windows=True)
            service.register(flags.for_service(options))
        elif options.unregister_service:
            service.unregister()
        else:
            service.run(partial(_serve, options))
        return 0
    else:  # noqa: RET505  # mypy follows a platform check only through if and else.
        raise SetupError("the service flags are for Windows")


def _serve(options: argparse.Namespace, stop: threading.Event) -> int:
    health = Health(daemon_status.path_beside(options.subnet_file))
    try:
        _run(options, health, stop)
    except KeyboardInterrupt:
        pass
    except Exception as error:
        is_bug = not isinstance(error, SetupError)
        log.error("%s", error, exc_info=is_bug)
        health.report("exit", f"exited: {error!r}" if is_bug else f"exited: {error}")
        return 1
    log.info("stopped; pods keep their network")
    health.report("exit", "stopped")
    return 0


def _run(options: argparse.Namespace, health: Health, stop: threading.Event) -> None:
    config = netconf.load(in_sandbox(options.net_config_path), windows=sys.platform == "win32")
    node, public_ip = options.node_name, options.public_ip
    store: Store
    if options.nodes_file:
        from flannel.stores.file import FileStore

        node = node or socket.gethostname()
        store = FileStore(in_sandbox(options.nodes_file), node, config)
        listed = store.listing()[node]  # A bad file is fatal now, and only reported later.
        public_ip = public_ip or listed.public_ip
    else:
        from flannel.stores import kubeconfig, kubernetes

        if not node:
            raise SetupError("set NODE_NAME to the name of this machine's Node")
        store = kubernetes.KubernetesStore(kubeconfig.connect(options.kubeconfig_file), node)
    if options.healthz_port:
        probes.serve(health, options.healthz_ip, options.healthz_port)
    health.publish()
    follower = Follower(store, health)
    backend = _backend(options, config, follower, stop)
    link = underlay.find(options.iface, public_ip)
    log.info("%s: %s over %s (%s)", node, config.summary, link.name, link.address)
    settings = Settings(node, config, options.subnet_file, options.ip_masq)
    agent.run(follower, Reconciler(settings, link, store, backend), health, stop)


def _backend(
    options: argparse.Namespace, config: NetConf, follower: Follower, stop: threading.Event
) -> Backend:
    if sys.platform == "win32":
        import hns
        from flannel.backends import windows
        from flannel.backends.windows.host_routes import SavedRoutes

        client = hns.Client(trace=log.info if options.hns_debug else None)
        path = f"{os.path.splitext(options.subnet_file)[0]}.routes.json"
        saved = SavedRoutes(path, client.host, config.is_leasable)
        # A restart during an outage: without its routes the host may find no interface or API.
        deadline = time.monotonic() + _LINK_SECONDS
        while not saved.restore() and time.monotonic() < deadline and not stop.wait(0.5):
            pass
        tuning = windows.Options(
            options.ipam_dir, options.sweep_interval, not options.hns_single_policies
        )
        return windows.WindowsBackend(config, client, tuning, saved, follower.dial)
    else:  # noqa: RET505
        from flannel.backends.linux import LinuxBackend

        return LinuxBackend(config, ip_masq=options.ip_masq)


if __name__ == "__main__":
    sys.exit(main())
