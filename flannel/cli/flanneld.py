"""The flanneld command."""

import argparse
import gc
import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from cni import subnet_env
from cni.config import Field
from cni.errors import CniError
from flannel.cli import end_on_signals, use_utf8
from flannel.daemon import flags, lifecycle, logs, network_policy, open_store, secrets
from flannel.daemon.lifecycle import Daemon
from flannel.daemon.live_config import LiveConfig, file_contents
from flannel.errors import FatalError, SetupError
from flannel.inputs.host_process import in_sandbox
from flannel.inputs.reading import load_json, reading
from flannel.model import netconf
from flannel.model.netconf import NetConf

log = logging.getLogger("flannel")


def main(argv: Sequence[str] | None = None) -> int:
    use_utf8()
    gc.set_threshold(10_000)  # Leases are many and long-lived, and hold no cycles.
    given = flags.parse(argv)
    try:
        logs.start(None if given.register_service else given.log_file, given.log_format)
        if given.register_service or given.unregister_service or given.run_service:
            return _as_service(given)
    except SetupError as error:
        print(f"flanneld: {error}", file=sys.stderr)
        return 1
    end_on_signals()
    return _serve(given, threading.Event())


def _as_service(given: argparse.Namespace) -> int:
    if sys.platform == "win32":
        from flannel.daemon import service

        if given.register_service:
            if given.kube_subnet_mgr or given.nodes_file:
                _net_conf_file(given)
            command = [*_this_program(), "--run-service"]
            public, secret = flags.for_service(given)
            secrets.save(secret)
            service.register(subprocess.list2cmdline([*command, *public]))
            print(f"Registered the service {service.NAME}. Start or restart it to use these flags.")
        elif given.unregister_service:
            service.unregister()
            secrets.save({})
        else:
            service.run(partial(_serve, given))
        return 0
    else:  # noqa: RET505  # mypy follows a platform check only through if and else.
        raise SetupError("the service flags are for Windows")


def _this_program() -> list[str]:
    """Not flanneld.exe, which Windows would lock against an upgrade."""
    if os.path.basename(sys.argv[0]) == "run.py":  # The zip's, which alone finds its packages.
        return [sys.executable, "-I", "-S", os.path.abspath(sys.argv[0]), "flanneld"]
    return [sys.executable, "-P", "-m", "flannel.cli.flanneld"]


def _serve(given: argparse.Namespace, stop: threading.Event) -> int:
    if sys.platform == "win32" and not given.cni_conf_dir:
        from flannel.tools.survey import layout

        directories, problem = layout.find(None, None, windows=True)
        given.cni_conf_dir = directories.conf_dir
        if problem:
            log.warning("looking for the CNI config in %s: %s", given.cni_conf_dir, problem)
    options, shown = flags.options(given), flags.for_status(given)
    serve = _on_kubernetes if given.kube_subnet_mgr else _on_file if given.nodes_file else _on_etcd
    try:
        with suppress(KeyboardInterrupt), lifecycle.started(options, stop, shown) as running:
            if not given.network_policy:
                running.retry_until_answered(partial(network_policy.turn_off, given))
            serve(running, given)
    except Exception as error:
        log.error("%s", error, exc_info=not isinstance(error, SetupError | FatalError))
        return 1
    log.info("stopped; pods keep their network")
    return 0


def _on_kubernetes(running: Daemon, given: argparse.Namespace) -> None:
    configs = _net_conf_file(given)
    pod = (os.environ.get("POD_NAMESPACE", ""), os.environ.get("POD_NAME", ""))
    if not given.node_name and not all(pod):
        raise SetupError("set NODE_NAME to this machine's Node, or POD_NAME and POD_NAMESPACE")
    store = open_store.kubernetes(given)
    running.take_charge(configs)
    node = given.node_name or running.retry_until_answered(partial(store.node_of_pod, *pod))
    with network_policy.if_asked(given, node, running):
        running.serve(store, node, configs, _following_file(given, configs))


def _on_file(running: Daemon, given: argparse.Namespace) -> None:
    from flannel.stores.file import FileStore, copy_path

    configs, node = _net_conf_file(given), given.node_name or socket.gethostname()
    if any(config.network.version == 6 for config in configs):
        raise SetupError("EnableIPv6 needs Kubernetes or etcd: a list of nodes is IPv4")
    copy = copy_path(given.ipam_dir, given.subnet_file)
    store = FileStore(in_sandbox(given.nodes_file), node, configs[0], given.public_ip, copy)
    store.listing()  # A bad file is fatal now, and only reported later.
    running.serve(store, node, configs, _following_file(given, configs))


def _on_etcd(running: Daemon, given: argparse.Namespace) -> None:
    store = open_store.etcd(given)
    running.take_charge(running.earlier_configs)  # The config itself is in etcd.
    configs = _parsed(Field(running.retry_until_answered(store.net_conf)), store.config_key)
    running.take_charge(configs)
    public_ips = running.retry_until_answered(
        lambda: [running.locate(c).public_ip for c in configs]
    )
    previous = []
    with suppress(OSError, CniError):
        previous = subnet_env.load(given.subnet_file).subnets
    acquire = partial(store.acquire, public_ips, previous, running.addresses())
    node = running.retry_until_answered(acquire)
    live = LiveConfig(configs, store.config_key, store.net_conf_contents)
    running.serve(store, node, configs, live)


def _following_file(given: argparse.Namespace, configs: list[NetConf]) -> LiveConfig:
    path = in_sandbox(given.net_config_path)
    return LiveConfig(configs, path, partial(file_contents, path))


def _net_conf_file(given: argparse.Namespace) -> list[NetConf]:
    path = in_sandbox(given.net_config_path)
    return _parsed(load_json(path), path)


def _parsed(document: Field, source: str) -> list[NetConf]:
    with reading(source):
        return netconf.parse(document, windows=sys.platform == "win32")


if __name__ == "__main__":
    sys.exit(main())
