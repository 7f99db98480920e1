"""Where this node's container runtime looks for its CNI config and plugins."""

import os

from flannel.tools.config import conf_dir as directory
from flannel.tools.config.presets import PRESETS
from flannel.tools.survey.facts import if_known


def find(conf_dir: str | None, bin_dir: str | None, *, windows: bool) -> tuple[str, str]:
    """Those that are not given are the distribution's, which its config directory shows."""
    usual, *own = dict.fromkeys(
        (layout.conf_dir, layout.bin_dir)
        for layout in (preset.on(windows=windows) for preset in PRESETS.values())
    )
    # A distribution with a directory of its own reads no other, whatever the usual one holds.
    for candidate in (*own, usual, *([_containerd_on_windows()] if windows else [])):
        if _is_in_use(candidate[0], conf_dir):
            return candidate[0], bin_dir or candidate[1]
    return conf_dir or usual[0], bin_dir or usual[1]


def _is_in_use(candidate: str, given: str | None) -> bool:
    if given:
        return os.path.normcase(os.path.abspath(given)) == os.path.normcase(candidate)
    return bool(if_known(lambda: directory.candidates(candidate)))


def _containerd_on_windows() -> tuple[str, str]:
    root = os.path.join(os.environ.get("PROGRAMFILES", r"C:\Program Files"), "containerd", "cni")
    return os.path.join(root, "conf"), os.path.join(root, "bin")
