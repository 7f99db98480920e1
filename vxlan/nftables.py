"""nftables: written through `nft` in one transaction, and read by netlink, which is far cheaper."""

import errno
import os
import struct
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from vxlan.netlink import NETFILTER, Message, Socket, as_text, attributes, text_attribute

_GETTABLE, _GETCHAIN, _GETRULE = 0x0A01, 0x0A04, 0x0A07
_NFGENMSG_INET = struct.pack("=BBH", 1, 0, 0)
_TABLE, _RULE_CHAIN, _CHAIN_NAME = 1, 2, 3
_NO_NFTABLES = (errno.EPROTONOSUPPORT, errno.EINVAL, errno.EOPNOTSUPP)


class Chain(NamedTuple):
    """A base chain."""

    hook: str
    priority: int
    rules: Sequence[str]
    kind: str = "nat"


def find_program(name: str) -> str | None:
    import shutil  # Slow to import, and most pods need no rules.

    # Runtimes often start plugins with a PATH that lacks the sbin directories.
    search_path = os.pathsep.join([os.environ.get("PATH") or os.defpath, "/usr/sbin", "/sbin"])
    return shutil.which(name, path=search_path)


def find_nft() -> str:
    if nft := find_program("nft"):
        return nft
    raise OSError(
        errno.ENOENT, "NAT and forward rules need the nft program: install the nftables package"
    )


class Table(NamedTuple):
    """One table of the inet family. Names and rules must be the program's own text."""

    name: str
    locks: Sequence[int] = ()  # Descriptors for `nft` to hold, since it can outlive its caller.

    def chain_names(self) -> set[str]:
        return set(self._listed(_GETCHAIN, _CHAIN_NAME))

    def holds(self, chains: Mapping[str, Chain]) -> bool:
        """Whether each chain is there, with as many rules as it should have."""
        counts = Counter(self._listed(_GETRULE, _RULE_CHAIN))
        return all(counts[name] == len(chain.rules) for name, chain in chains.items())

    def write(self, chains: Mapping[str, Chain]) -> None:
        commands = [f"add table inet {self.name}"]
        for name, chain in chains.items():
            target = f"inet {self.name} {name}"
            hook = f"type {chain.kind} hook {chain.hook} priority {chain.priority};"
            commands += [f"add chain {target} {{ {hook} }}", f"flush chain {target}"]
            commands += [f"add rule {target} {rule}" for rule in chain.rules]
        self._run(commands)

    def delete(self, chain_names: Iterable[str]) -> None:
        targets = [f"inet {self.name} {name}" for name in chain_names]
        if targets:
            verbs = ("add", "flush", "delete")  # The first, in case another call has deleted it.
            self._run(f"{verb} chain {target}" for target in targets for verb in verbs)

    def drop_if_empty(self) -> None:
        if self.name in self._listed(_GETTABLE, _TABLE) and not self.chain_names():
            self._run([f"delete table inet {self.name}"])

    def _listed(self, kind: int, name_attribute: int) -> list[str]:
        request = _NFGENMSG_INET + text_attribute(_TABLE, self.name)
        try:
            with Socket(NETFILTER) as socket:
                rows = socket.dump(Message(kind, 0, request, f"list nftables table {self.name}"))
        except OSError as error:
            if error.errno in _NO_NFTABLES:
                return []
            raise
        listed = (attributes(row, len(_NFGENMSG_INET)) for row in rows)
        return [as_text(f[name_attribute]) for f in listed if as_text(f[_TABLE]) == self.name]

    def _run(self, commands: Iterable[str]) -> None:
        import subprocess

        nft, script = [find_nft(), "-f", "-"], "\n".join(commands) + "\n"
        done = subprocess.run(
            nft, input=script, capture_output=True, text=True, pass_fds=self.locks
        )
        if done.returncode:
            raise OSError(errno.EIO, f"nft refused the rules: {done.stderr.strip()}")
