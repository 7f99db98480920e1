"""Upstream's iptables chains: FLANNEL-FWD, and the masquerade of a pod that Go's bridge added.

The first is for hosts where iptables drops forwarded packets by default. A packet must pass every
table, so an accept in ours cannot override that policy.
"""

import errno
import hashlib
import re
import shlex
import subprocess
from contextlib import suppress

from vxlan.links import Prefix
from vxlan.nftables import find_program

_CHAIN = "FLANNEL-FWD"
_COMMENT = ["-m", "comment", "--comment", "flanneld forward"]
_PLAIN_RULE = r'[\w ./:-]*("flanneld forward")?[\w ./:-]*'


def missing(network: Prefix) -> list[list[str]]:
    """The commands that would let the network's traffic through. None, as a rule."""
    commands = []
    for program in programs(network.version):
        forward = _listed(program, "FORWARD")
        if ["-P", "FORWARD", "DROP"] in forward:
            held = [*forward, *_listed(program, _CHAIN)]
            commands += [
                [program, "-w", "5", *each] for each in _wanted(network) if each not in held
            ]
    return commands


def removals(network: Prefix) -> list[list[str]]:
    """The chain goes too, unless it has another network's rules."""
    commands = []
    make, *rules, jump = _wanted(network)
    for program in programs(network.version):
        held = _listed(program, _CHAIN)
        doomed = [["-D", *rule[1:]] for rule in rules if rule in held]
        if make in held and len(held) == 1 + len(doomed):
            doomed += [["-D", *jump[1:]]] * _listed(program, "FORWARD").count(jump) + [
                ["-X", _CHAIN]
            ]
        commands += [[program, "-w", "5", *each] for each in doomed]
    return commands


def masquerade_removals(network_name: str, container_id: str) -> list[list[str]]:
    digest = hashlib.sha512(f"{network_name}{container_id}".encode()).hexdigest()
    chain, commands = f"CNI-{digest[:24]}", []
    for program in (*programs(4, "nat"), *programs(6, "nat")):
        if _lines(program, "nat", chain):
            rules = _lines(program, "nat", "POSTROUTING")
            jumps = [shlex.split(rule) for rule in rules if rule.endswith(f" -j {chain}")]
            doomed = [*(["-D", *jump[1:]] for jump in jumps), ["-F", chain], ["-X", chain]]
            commands += [[program, "-w", "5", "-t", "nat", *each] for each in doomed]
    return commands


def run(commands: list[list[str]]) -> None:
    for command in commands:
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise OSError(errno.EIO, f"{shlex.join(command)} failed: {done.stderr.strip()}")


def _wanted(network: Prefix) -> list[list[str]]:
    """As `iptables -S` prints them."""
    return [
        ["-N", _CHAIN],
        *(["-A", _CHAIN, end, str(network), *_COMMENT, "-j", "ACCEPT"] for end in ("-s", "-d")),
        ["-A", "FORWARD", *_COMMENT, "-j", _CHAIN],
    ]


def programs(version: int, table: str = "filter") -> list[str]:
    """The host's policy may be in either of the kernel's two rule systems."""
    stem = "ip" if version == 4 else "ip6"
    found = [find_program(f"{stem}tables-nft") or find_program(f"{stem}tables")]
    # Only if its table is in use: merely asking would load it.
    with suppress(OSError), open(f"/proc/thread-self/net/{stem}_tables_names") as names:
        if table in names.read().split():
            found.append(find_program(f"{stem}tables-legacy"))
    return [program for program in found if program]


def _listed(program: str, chain: str) -> list[list[str]]:
    # Only ours are parsed: another rule's comment can hold anything.
    lines = _lines(program, "filter", chain)
    return [shlex.split(line) for line in lines if re.fullmatch(_PLAIN_RULE, line)]


def _lines(program: str, table: str, chain: str) -> list[str]:
    done = subprocess.run([program, "-w", "5", "-t", table, "-S", chain], capture_output=True)
    return done.stdout.decode(errors="replace").splitlines()
