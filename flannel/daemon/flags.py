"""flanneld's flags: upstream's, in Go's syntax and from the environment, and a few of our own."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, NamedTuple

from cni import files
from flannel.build import VERSION
from flannel.daemon import go_flags, secrets
from flannel.daemon.go_flags import boolean
from flannel.inputs.go_regex import go_regex
from flannel.inputs.host_process import in_sandbox
from flannel.model import settings
from flannel.model.options import Options

_EPILOG = """\
Flags take one dash or two. One that is not given is read from the environment: FLANNELD_IP_MASQ
for --ip-masq. With neither --kube-subnet-mgr nor --nodes-file, leases are in etcd.

examples:
  NODE_NAME=node1 flanneld --kube-subnet-mgr --kubeconfig-file=kubeconfig --ip-masq
  flanneld --etcd-endpoints=https://192.0.2.1:2379 --etcd-cafile=ca.crt --iface=eth1
  flanneld --register-service --node-name=win1 --kube-subnet-mgr --kubeconfig-file=C:\\k\\config
"""
SERVICE_LOG = files.on_system_drive("/var/log/flanneld/flanneld.log")
_IN_SANDBOX = ("net-config-path", "kubeconfig-file", "nodes-file", "network-policy-kubeconfig")


def _path(text: str) -> str:
    return text


def _urls(text: str) -> str:
    return text


def _secret(text: str) -> str:
    return text


def _log_format(text: str) -> str:
    if text not in ("text", "json"):
        raise ValueError(f"{text!r} is not text or json")
    return text


def _between(low: int, high: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        value = go_flags.integer(text)
        if value is None or not low <= value <= high:
            raise ValueError(f"{text!r} is not a whole number from {low} to {high}")
        return value

    return number


class _Flag(NamedTuple):
    name: str
    parse: Callable[[str], Any]
    help: str
    own_default: Any = None  # For a flag that is not one of Options.

    @property
    def attribute(self) -> str:
        return self.name.replace("-", "_")

    @property
    def default(self) -> Any:
        return getattr(Options, self.attribute, self.own_default)


_GROUPS = {
    "the network": [
        _Flag("net-config-path", _path, "its settings", "/etc/kube-flannel/net-conf.json"),
        _Flag("subnet-file", _path, "where plugins find the lease"),
        _Flag("iface", str, "the interface to other nodes, by name or address; repeatable"),
        _Flag("iface-regex", go_regex, "or by a pattern for either; repeatable"),
        _Flag("iface-can-reach", ip_address, "or as the one that leads to this address"),
        _Flag("public-ip", IPv4Address, "where other nodes reach this one"),
        _Flag("public-ipv6", IPv6Address, "the same for IPv6"),
        _Flag("ip-masq", boolean, "masquerade traffic that leaves the pod network"),
        _Flag("ipam-dir", _path, "host-local's dataDir"),
        _Flag("sweep-interval", _between(0, 86400), "seconds between sweeps for leaks; 0 is never"),
        _Flag("secrets-file", _path, "more flags, as a JSON object that only root may read"),
        _Flag("serve-cni", boolean, "answer the plugin calls of installed launchers"),
    ],
    "leases in Kubernetes or a file": [
        _Flag("kube-subnet-mgr", boolean, "take leases from Nodes", False),
        _Flag("kubeconfig-file", _path, "how to reach the API server, when not in a pod"),
        _Flag("kube-api-url", _urls, "the API server, in place of the kubeconfig's or the pod's"),
        _Flag(
            "kube-annotation-prefix", str, "of the Node's annotations", "flannel.alpha.coreos.com"
        ),
        _Flag("set-node-network-unavailable", boolean, "set that condition to False", True),
        _Flag("nodes-file", _path, "take leases from this YAML list of nodes"),
        _Flag("node-name", str, "this node's name, in place of NODE_NAME"),
    ],
    "leases in etcd": [
        _Flag(
            "etcd-endpoints", _urls, "with commas", "http://127.0.0.1:4001,http://127.0.0.1:2379"
        ),
        _Flag("etcd-prefix", str, "of the keys", "/coreos.com/network"),
        _Flag("etcd-cafile", _path, "the authority to trust"),
        _Flag("etcd-certfile", _path, "the client certificate"),
        _Flag("etcd-keyfile", _path, "its key"),
        _Flag("etcd-username", str, "the user", ""),
        _Flag("etcd-password", _secret, "its password, which is safer in the environment", ""),
        _Flag("subnet-lease-renew-margin", _between(1, 1439), "minutes before expiry", 60),
    ],
    "NetworkPolicy": [
        _Flag("network-policy", boolean, "enforce it; without this, remove its rules", False),
        _Flag("network-policy-kubeconfig", _path, "for its watches, in place of --kubeconfig-file"),
    ],
    "reporting": [
        _Flag("healthz-ip", str, "where /healthz, /readyz and /metrics listen"),
        _Flag("healthz-port", _between(0, 65535), "their port; 0 turns them off"),
        _Flag("report-status", boolean, "keep a condition on the Node, for `status --cluster`"),
        _Flag("log-file", _path, "log to this file, and rotate it"),
        _Flag("log-format", _log_format, "text or json", "text"),
        *(
            _Flag(name, str, "accepted, and not read")
            for name in ("v", "vmodule", "log_backtrace_at")
        ),
    ],
    "Linux": [
        _Flag("ip-masq-fully-random-disable", boolean, "keep source ports where possible"),
        _Flag("ip-blackhole-route", boolean, "drop this node's pod traffic while it has no bridge"),
        _Flag("iptables-forward-rules", boolean, "accept forwarding to and from the network"),
        _Flag("iptables-resync", _between(1, 86400), "seconds in which lost rules return"),
    ],
    "Windows": [
        _Flag("cni-conf-dir", _path, "where the CNI config is, if not in containerd's directory"),
        _Flag("hns-single-policies", boolean, "send HNS one policy a request"),
        _Flag("hns-debug", boolean, "log every HNS request and reply"),
        _Flag("register-service", boolean, "make a service with these flags, and exit", False),
        _Flag("unregister-service", boolean, "stop and delete the service, and exit", False),
        _Flag("run-service", boolean, "for the service manager's use", False),
    ],
}
_METAVARS: dict[object, str] = {boolean: "[BOOL]", _path: "PATH"}
_FLAGS = {flag.name: flag for members in _GROUPS.values() for flag in members}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    given = argparse.Namespace()
    try:
        written = _written(parser, sys.argv[1:] if argv is None else argv)
        secret = secrets.load(_value(_FLAGS["secrets-file"], written.get("secrets-file")))
        for name in secret.keys() - _FLAGS.keys():
            raise ValueError(f"--secrets-file: {name!r:.100} is not a flag")
        for flag in _FLAGS.values():
            texts = written.get(flag.name)
            if texts is None and flag.name in secret:
                texts = [secret[flag.name]]
            setattr(given, flag.attribute, _value(flag, texts))
    except ValueError as error:
        parser.error(str(error))
    given.node_name = given.node_name or os.environ.get("NODE_NAME")
    if given.run_service and not given.log_file:
        given.log_file = SERVICE_LOG
    if given.kube_subnet_mgr and given.nodes_file:
        parser.error("choose one lease store: --kube-subnet-mgr or --nodes-file")
    if given.network_policy and not given.kube_subnet_mgr:
        parser.error("--network-policy needs --kube-subnet-mgr")
    if given.register_service and given.kube_subnet_mgr and not given.node_name:
        parser.error("a service needs --node-name")
    return given


def options(given: argparse.Namespace) -> Options:
    return Options(**{f.name: getattr(given, f.name) for f in dataclasses.fields(Options)})


def for_status(given: argparse.Namespace) -> dict[str, Any]:
    """The flags in effect, for a reader that has another working directory, and may be anyone."""
    shown: dict[str, Any] = {}
    for flag in _FLAGS.values():
        held = getattr(given, flag.attribute)
        if held is None or flag.parse is _secret:
            continue
        if held and flag.parse is _path:
            held = os.path.abspath(in_sandbox(held) if flag.name in _IN_SANDBOX else held)
        elif flag.parse is _urls:
            held = settings.without_credentials(held)
        shown[flag.name] = held if isinstance(held, int | tuple) else str(held)
    return shown


def from_status(shown: Mapping[str, Any]) -> argparse.Namespace:
    """The reverse. What is left out comes from the environment. Raises ValueError."""
    given = argparse.Namespace()
    with suppress(ValueError):  # Only root may read it.
        for name, value in secrets.load(shown.get("secrets-file")).items():
            if shown.get(name) in (None, settings.without_credentials(value)):
                shown = {**shown, name: value}
    for flag in _FLAGS.values():
        held = shown.get(flag.name)
        texts = None if held is None else [*map(str, held if isinstance(held, list) else [held])]
        setattr(given, flag.attribute, _value(flag, texts))
    return given


def for_service(given: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """The same flags, for a process with another environment and working directory.

    Any user can read a service's arguments, so those that hold a secret come apart, by name.
    """
    arguments, secret = [], {}
    for flag in _FLAGS.values():
        held = getattr(given, flag.attribute)
        if held == flag.default or flag.name.endswith("-service") or flag.name == "secrets-file":
            continue
        if is_secret(flag.name, held):
            secret[flag.name] = held
        else:
            for value in held if isinstance(held, tuple) else [held]:
                shown = os.path.abspath(value) if flag.parse is _path else value
                arguments.append(f"--{flag.name}={shown}")
    if given.etcd_username and not given.etcd_password:  # An upgrade need not be told it again.
        secret |= secrets.saved("etcd-password")
    if secret:
        arguments.append(f"--secrets-file={os.path.abspath(secrets.PATH)}")
    return arguments, secret


def is_secret(name: str, value: str) -> bool:
    kind = _FLAGS[name].parse if name in _FLAGS else None
    return kind is _secret or (kind is _urls and value != settings.without_credentials(value))


def as_written(argv: Sequence[str]) -> dict[str, list[str]]:
    """Only the flags that are given, unparsed, with absolute paths. Raises ValueError."""
    return {
        name: [os.path.abspath(t) if t and _FLAGS[name].parse is _path else t for t in texts]
        for name, texts in _written(_parser(), argv).items()
        if name in _FLAGS
    }


def _value(flag: _Flag, texts: list[str] | None) -> Any:
    source = f"--{flag.name}"
    if texts is None and not flag.name.endswith("-service"):
        source = f"FLANNELD_{flag.attribute.upper()}"
        texts = [os.environ.get(source, "")]
    try:
        values = [flag.parse(text) for text in texts or () if text]  # Empty is unset.
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from error
    is_repeatable = flag.default == ()
    return tuple(values) if is_repeatable else [flag.default, *values][-1]


def _written(parser: argparse.ArgumentParser, argv: Sequence[str]) -> dict[str, list[str]]:
    switches = {"h", "help", "version"} | {f.name for f in _FLAGS.values() if f.parse is boolean}
    written, ignored = go_flags.split(argv, switches | _FLAGS.keys(), switches)
    if "h" in written or "help" in written:
        parser.print_help()
        parser.exit()
    if boolean(written.get("version", ["false"])[-1]):
        parser.exit(0, f"flanneld (pyflannel) {VERSION}\n")
    if ignored:
        first = ignored[0].partition("=")[0]
        print(f"warning: the arguments from {first!r} on are ignored, as in Go", file=sys.stderr)
    return written


def _parser() -> argparse.ArgumentParser:
    """For help and errors. argparse cannot read Go's syntax."""
    parser = argparse.ArgumentParser(
        prog="flanneld",
        usage="flanneld [FLAG]...",
        description="Publish this node's lease, and keep a path to every other node's pods.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="store_true", help="print the version, and exit")
    for title, members in _GROUPS.items():
        group = parser.add_argument_group(title)
        for flag in members:
            text = f"{flag.help} (default: {flag.default})" if flag.default else flag.help
            value = _METAVARS.get(flag.parse, "VALUE")
            group.add_argument(f"--{flag.name}", metavar=value, help=text)
    return parser
