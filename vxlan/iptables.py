"""Upstream's FLANNEL-FWD chain, for hosts where iptables drops forwarded packets by default.

A packet must pass every table, so an accept in ours cannot override that policy.
"""

import errno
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


def programs(version: int) -> list[str]:
    """The host's policy may be in either of the kernel's two rule systems."""
    stem = "ip" if version == 4 else "ip6"
    found = [find_program(f"{stem}tables-nft") or find_program(f"{stem}tables")]
    # Only if its table is in use: merely asking would load it.
    with suppress(OSError), open(f"/proc/thread-self/net/{stem}_tables_names") as names:
        if "filter" in names.read().split():
            found.append(find_program(f"{stem}tables-legacy"))
    return [program for program in found if program]


def _listed(program: str, chain: str) -> list[list[str]]:
    done = subprocess.run([program, "-w", "5", "-S", chain], capture_output=True)
    # Only ours are parsed: another rule's comment can hold anything.
    lines = done.stdout.decode(errors="replace").splitlines()
    return [shlex.split(line) for line in lines if re.fullmatch(_PLAIN_RULE, line)]
