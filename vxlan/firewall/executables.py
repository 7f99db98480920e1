"""Finding `nft`, `iptables` and other system programs."""

import errno
import os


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
