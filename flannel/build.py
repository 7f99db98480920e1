"""Which pyflannel this is."""

import hashlib
from functools import cache
from pathlib import Path

VERSION = "0.1.0"
PACKAGES = ("cni", "flannel", "hns", "vxlan")
NOT_FOR_NODES = "hns/testing"
ROOT = Path(__file__).resolve().parents[1]


def sources() -> list[Path]:
    """The code that a node needs, relative to ROOT."""
    found = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    needed = (path for path in found if not path.is_relative_to(ROOT / NOT_FOR_NODES))
    return sorted((path.relative_to(ROOT) for path in needed), key=Path.as_posix)


@cache
def build_id() -> str:
    """The version and a digest of the code, since two checkouts can have one version."""
    digest = hashlib.sha256()
    for path in sources():
        digest.update(b"%b\0%b\0" % (path.as_posix().encode(), (ROOT / path).read_bytes()))
    return f"{VERSION}-{digest.hexdigest()[:10]}"
