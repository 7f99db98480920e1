"""The flags of the flanneld that a node already has, Go's or ours, and which of them to keep."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, ip_address
from typing import NamedTuple

from flannel.inputs.go_regex import go_regex
from flannel.model.options import Options
from flannel.tools.config import processes

Flags = Mapping[str, Sequence[str]]  # Each flag's values, by its name without dashes.

INTERFACE = ("iface", "iface-regex", "iface-can-reach")
PUBLIC_IP = ("public-ip", "public-ipv6")
_SWITCHES = (
    "ip-masq",
    "ip-masq-fully-random-disable",
    "ip-blackhole-route",
    "iptables-forward-rules",
)
# These decide how the node's traffic flows. Paths are not among them: they may be a container's.
KEPT = (*INTERFACE, *PUBLIC_IP, *_SWITCHES, "kube-annotation-prefix")
_READ = (*KEPT, "kube-subnet-mgr", "net-config-path", "nodes-file", "node-name", "kubeconfig-file")


class Flanneld(NamedTuple):
    source: str
    flags: Flags
    net_conf_path: str | None = None  # As this process can open it.

    @property
    def uses_kubernetes(self) -> bool:
        return is_on(self.flags, "kube-subnet-mgr")


def is_on(flags: Flags, name: str) -> bool:
    return flags.get(name, [""])[-1].lower() in ("1", "t", "true")


def read(words: Sequence[str], environment: Mapping[str, str]) -> Flags:
    """In Go's syntax. Other flags are passed over, since each version has its own."""
    found: dict[str, list[str]] = {}
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.lstrip("-").partition("=")
        if word.startswith("-") and name in _READ:
            if not equals:
                value = "true" if name in (*_SWITCHES, "kube-subnet-mgr") else following
            found.setdefault(name, []).append(value)
    for name in _READ:
        if value := environment.get(f"FLANNELD_{name.upper().replace('-', '_')}", ""):
            found.setdefault(name, [value])
    return found


def spelled(flags: Flags) -> list[str]:
    return [f"--{name}={value}" for name, values in flags.items() for value in values]


def interface_options(flags: Flags) -> Options:
    """As much as chooses the interface. Raises ValueError."""
    reached, public_ip = (flags.get(name, [""])[-1] for name in ("iface-can-reach", "public-ip"))
    return Options(
        iface=[each for each in flags.get("iface", ()) if each],
        iface_regex=[go_regex(each) for each in flags.get("iface-regex", ()) if each],
        iface_can_reach=ip_address(reached) if reached else None,
        public_ip=IPv4Address(public_ip) if public_ip else None,
    )


def of_linux_process() -> Flanneld | None:
    """The one in this network namespace. A DaemonSet's is, though its files are elsewhere."""
    for process in processes.privileged("net"):
        with suppress(OSError):  # It has ended.
            words = processes.strings(process / "cmdline")
            if _is_flanneld(words):
                environment = dict(
                    each.partition("=")[::2] for each in processes.strings(process / "environ")
                )
                flags = read(words, environment)
                path = flags.get("net-config-path", ["/etc/kube-flannel/net-conf.json"])[-1]
                seen = f"{process}/root{path}" if os.path.isabs(path) else f"{process}/cwd/{path}"
                return Flanneld("the running flanneld", flags, seen)
    return None


def of_windows_service() -> Flanneld | None:
    if sys.platform == "win32":
        from flannel.daemon import service

        if _is_flanneld(words := service.arguments()):
            flags = read(words, {})
            return Flanneld("the service flanneld", flags, flags.get("net-config-path", [""])[-1])
    return None


def _is_flanneld(words: Sequence[str]) -> bool:
    programs = [os.path.basename(word).lower() for word in words if not word.startswith("-")]
    if programs and programs[0].startswith("python"):
        programs = [each for each in programs[1:3] if each != "run.py"]
    name = r"(flannel\.cli\.)?flanneld(-\w+)?(\.exe)?"
    return bool(programs and re.fullmatch(name, programs[0]))
