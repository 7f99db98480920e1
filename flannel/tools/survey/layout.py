"""Where this node's container runtime looks for its CNI config and plugins."""

import os

from flannel.errors import SetupError
from flannel.inputs.reading import load_json
from flannel.tools.config import conf_dir as directory
from flannel.tools.config import containerd
from flannel.tools.config.containerd import Directories
from flannel.tools.config.presets import PRESETS, Preset
from flannel.tools.survey.facts import if_known


def find(conf_dir: str | None, bin_dir: str | None, *, windows: bool) -> tuple[Directories, str]:
    """Those that are not given are the runtime's. If they are only the usual ones, also why."""
    preset = PRESETS["kubeadm"]
    usual = preset.on(windows=windows)
    # A distribution with a directory of its own reads no other, whatever the usual one holds.
    for each in PRESETS.values():
        own = each.on(windows=windows).conf_dir
        if each.has_kubernetes:
            is_found = own != usual.conf_dir and _is_in_use(own, conf_dir)
        else:
            is_found = _was_installed(each, windows=windows)
        if is_found:
            preset = each
            break
    try:
        return containerd.directories(preset, conf_dir, bin_dir, windows=windows), ""
    except SetupError as error:
        return Directories(conf_dir or usual.conf_dir, [bin_dir or usual.bin_dir]), str(error)


def _was_installed(preset: Preset, *, windows: bool) -> bool:
    """Its directories are containerd's defaults, so only install's record tells."""
    path = os.path.join(preset.on(windows=windows).bin_dir, ".pyflannel", "installed.json")
    return if_known(lambda: load_json(path)["given"]["own"]["preset"].text()) == preset.name


def _is_in_use(candidate: str, given: str | None) -> bool:
    if given:
        return os.path.normcase(os.path.abspath(given)) == os.path.normcase(candidate)
    return bool(if_known(lambda: directory.candidates(candidate)))
