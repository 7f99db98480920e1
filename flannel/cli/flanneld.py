"""The flanneld command."""

import argparse
import logging
import os
import signal
import socket
import sys
from collections.abc import Sequence
from importlib.metadata import version
from ipaddress import IPv4Address

from cni import subnet_env
from flannel import agent, netconf, underlay
from flannel.errors import SetupError
from flannel.lease import Backend, Store
from flannel.reconcile import Reconciler, Settings

log = logging.getLogger(__name__)

_EXAMPLES = """\
examples:
  NODE_NAME=node1 flanneld --kube-subnet-mgr --kubeconfig-file=kubeconfig --ip-masq
  NODE_NAME=node1 flanneld --nodes-file=nodes.yaml --net-config-path=net-conf.json
"""


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("flannel").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(options)
    except SetupError as error:
        log.error("%s", error)
        return 1
    except KeyboardInterrupt:
        log.info("stopped; pods keep their network")
    return 0


def _run(options: argparse.Namespace) -> None:
    config = netconf.load(options.net_config_path, windows=sys.platform == "win32")
    node = os.environ.get("NODE_NAME", "")
    public_ip = options.public_ip
    store: Store
    if options.nodes_file:
        from flannel.stores.file import FileStore

        node = node or socket.gethostname()
        store = FileStore(options.nodes_file, node, config.vni)
        listed = store.listing()[node]  # A bad file is fatal now, and only reported later.
        public_ip = public_ip or listed.public_ip
    else:
        from flannel.stores import kubeconfig, kubernetes

        if not node:
            raise SetupError("set NODE_NAME to the name of this machine's Node")
        store = kubernetes.KubernetesStore(kubeconfig.connect(options.kubeconfig_file), node)
    link = underlay.find(options.iface, public_ip)
    log.info("%s: VNI %d over %s (%s)", node, config.vni, link.name, link.address)
    settings = Settings(node, config, options.subnet_file, options.ip_masq)
    agent.run(store, Reconciler(settings, link, store, _backend(settings)))


def _backend(settings: Settings) -> Backend:
    backend: Backend
    if sys.platform == "win32":
        from flannel.backends.windows import WindowsBackend
        from hns import Client

        backend = WindowsBackend(settings.config, Client())
    else:
        from flannel.backends.linux import LinuxBackend

        backend = LinuxBackend(settings.config, ip_masq=settings.ip_masq)
    return backend


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="flanneld",
        description="Publish this node's lease, and keep a VXLAN tunnel to every other node.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument

    def switch(name: str, text: str) -> None:
        add(name, nargs="?", const=True, default=False, type=_boolean, metavar="BOOL", help=text)

    def path(name: str, text: str, default: str | None = None) -> None:
        shown = f" (default: {default})" if default else ""
        add(name, default=default, metavar="FILE", help=text + shown)

    switch("--kube-subnet-mgr", "take leases from Kubernetes Nodes")
    path("--kubeconfig-file", "how to reach the API server, when not running in a pod")
    path("--nodes-file", "take leases from this YAML list of nodes instead")
    path("--net-config-path", "the network's settings", "/etc/kube-flannel/net-conf.json")
    path("--subnet-file", "where the flannel plugin finds the lease", subnet_env.DEFAULT_PATH)
    add("--iface", action="append", default=[], help="the tunnel's interface, by name or address")
    add("--public-ip", type=IPv4Address, metavar="IP", help="where other nodes reach this one")
    switch("--ip-masq", "masquerade traffic that leaves the pod network")
    add("--version", action="version", version=f"flanneld (pyflannel) {version('pyflannel')}")
    options = parser.parse_args(argv)
    if options.kube_subnet_mgr == bool(options.nodes_file):
        parser.error("choose one lease store: --kube-subnet-mgr or --nodes-file")
    return options


def _boolean(text: str) -> bool:
    if text.lower() not in ("1", "t", "true", "0", "f", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return text.lower() in ("1", "t", "true")
