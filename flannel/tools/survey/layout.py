"""Where this node's container runtime looks for its CNI config and plugins."""

import os

from flannel.errors import SetupError
from flannel.tools.config import conf_dir as directory
from flannel.tools.config import containerd
from flannel.tools.config.containerd import Directories
from flannel.tools.config.presets import PRESETS
from flannel.tools.survey.facts import if_known


def find(conf_dir: str | None, bin_dir: str | None, *, windows: bool) -> tuple[Directories, str]:
    """Those that are not given are the runtime's. If they are only the usual ones, also why."""
    preset = PRESETS["kubeadm"]
    usual = preset.on(windows=windows)
    # A distribution with a directory of its own reads no other, whatever the usual one holds.
    for each in PRESETS.values():
        own = each.on(windows=windows).conf_dir
        if own != usual.conf_dir and _is_in_use(own, conf_dir):
            preset = each
            break
    try:
        return containerd.directories(preset, conf_dir, bin_dir, windows=windows), ""
    except SetupError as error:
        return Directories(conf_dir or usual.conf_dir, [bin_dir or usual.bin_dir]), str(error)


def _is_in_use(candidate: str, given: str | None) -> bool:
    if given:
        return os.path.normcase(os.path.abspath(given)) == os.path.normcase(candidate)
    return bool(if_known(lambda: directory.candidates(candidate)))
