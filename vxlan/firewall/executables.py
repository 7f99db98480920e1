"""Finding `nft`, `iptables` and other system programs, and whether they have anything to read."""

import errno
import os
from contextlib import suppress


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


def is_legacy_table_loaded(version: int, table: str) -> bool:
    """Whether iptables-legacy has this table. This reads /proc, since iptables would load it."""
    path = f"/proc/thread-self/net/{'ip' if version == 4 else 'ip6'}_tables_names"
    with suppress(FileNotFoundError, PermissionError), open(path, "rb", buffering=0) as names:
        return table.encode() in names.readall().split()
    return False
