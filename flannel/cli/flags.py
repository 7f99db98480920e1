"""flanneld's flags."""

import argparse
import os
from collections.abc import Callable, Sequence
from importlib.metadata import version
from ipaddress import IPv4Address
from typing import Any, NamedTuple

from cni import subnet_env
from cni.ipam import store

_EXAMPLES = """\
examples:
  NODE_NAME=node1 flanneld --kube-subnet-mgr --kubeconfig-file=kubeconfig --ip-masq
  NODE_NAME=node1 flanneld --nodes-file=nodes.yaml --net-config-path=net-conf.json
  flanneld --register-service --node-name=win1 --kube-subnet-mgr --kubeconfig-file=C:\\k\\config
"""
_SERVICE_LOG = "/var/log/flanneld/flanneld.log"


def _boolean(text: str) -> bool:
    if text.lower() not in ("1", "t", "true", "0", "f", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return text.lower() in ("1", "t", "true")


def _path(text: str) -> str:
    return text


def _up_to(high: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not text.isdecimal() or int(text) > high:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {high}")
        return int(text)

    return number


class _Flag(NamedTuple):
    name: str
    parse: Callable[[str], Any]
    default: Any
    help: str


_FLAGS = {
    "leases": [
        _Flag("kube-subnet-mgr", _boolean, False, "take leases from Kubernetes Nodes"),
        _Flag("kubeconfig-file", _path, None, "how to reach the API server, when not in a pod"),
        _Flag("nodes-file", _path, None, "take leases from this YAML list of nodes instead"),
        _Flag("node-name", str, "", "this node's name, in place of NODE_NAME"),
    ],
    "the network": [
        _Flag("net-config-path", _path, "/etc/kube-flannel/net-conf.json", "its settings"),
        _Flag("subnet-file", _path, subnet_env.DEFAULT_PATH, "where plugins find the lease"),
        _Flag("iface", str, [], "the interface to other nodes, by name or address"),
        _Flag("public-ip", IPv4Address, None, "where other nodes reach this one"),
        _Flag("ip-masq", _boolean, False, "masquerade traffic that leaves the pod network"),
    ],
    "reporting": [
        _Flag("healthz-ip", str, "0.0.0.0", "where /healthz and /readyz listen"),
        _Flag("healthz-port", _up_to(65535), 0, "their port; 0 turns them off"),
        _Flag("log-file", _path, None, "log to this file, and rotate it"),
    ],
    "Windows": [
        _Flag("ipam-dir", _path, store.DEFAULT_DIRECTORY, "host-local's dataDir"),
        _Flag("sweep-interval", _up_to(86400), 60, "seconds between sweeps for leaks; 0 is never"),
        _Flag("hns-single-policies", _boolean, False, "send HNS one policy a request"),
        _Flag("hns-debug", _boolean, False, "log every HNS request and reply"),
        _Flag("register-service", _boolean, False, "make a service with these flags, and exit"),
        _Flag("unregister-service", _boolean, False, "stop and delete the service, and exit"),
        _Flag("run-service", _boolean, False, "for the service manager's use"),
    ],
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="flanneld",
        usage="flanneld [FLAG]...",
        description="Publish this node's lease, and keep a path to every other node's pods.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    shown = f"flanneld (pyflannel) {version('pyflannel')}"
    parser.add_argument("--version", action="version", version=shown)
    for title, members in _FLAGS.items():
        group = parser.add_argument_group(title)
        for flag in members:
            group.add_argument(f"--{flag.name}", **_argument(flag))
    options = parser.parse_args(argv)
    options.node_name = options.node_name or os.environ.get("NODE_NAME", "")
    if options.run_service and not options.log_file:
        options.log_file = _SERVICE_LOG
    if options.kube_subnet_mgr == bool(options.nodes_file) and not options.unregister_service:
        parser.error("choose one lease store: --kube-subnet-mgr or --nodes-file")
    if options.register_service and options.kube_subnet_mgr and not options.node_name:
        parser.error("a service needs --node-name")
    return options


def for_service(options: argparse.Namespace) -> list[str]:
    """The same flags, for a process with another environment and working directory."""
    arguments = ["--run-service"]
    for flag in (flag for members in _FLAGS.values() for flag in members):
        given = getattr(options, flag.name.replace("-", "_"))
        if given != flag.default and not flag.name.endswith("-service"):
            for value in given if isinstance(given, list) else [given]:
                shown = os.path.abspath(value) if flag.parse is _path else value
                arguments.append(f"--{flag.name}={shown}")
    return arguments


def _argument(flag: _Flag) -> dict[str, Any]:
    text = f"{flag.help} (default: {flag.default})" if flag.default else flag.help
    metavar = "PATH" if flag.parse is _path else "VALUE"
    argument = {"type": flag.parse, "default": flag.default, "help": text, "metavar": metavar}
    if flag.parse is _boolean:
        return argument | {"nargs": "?", "const": True, "metavar": "BOOL"}
    return argument | {"action": "append"} if flag.default == [] else argument
