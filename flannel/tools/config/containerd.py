"""Where containerd looks for CNI configs and plugins, as its config.toml says."""

import glob
import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from cni import files, text
from cni.config import Field
from cni.errors import ConfigError
from flannel.errors import SetupError
from flannel.inputs.reading import reading
from flannel.tools.config import processes
from flannel.tools.config.presets import Preset

LINUX_CONFIG = "/etc/containerd/config.toml"
# The plugin that has the `cni` table, by config version. Later versions are as the last.
_PLUGINS = {1: "cri", 2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}


class Directories(NamedTuple):
    conf_dir: str
    bin_dirs: list[str]  # In the order in which they are searched.


def directories(
    preset: Preset, conf_dir: str | None, bin_dir: str | None, *, windows: bool
) -> Directories:
    """Each is as given, or else this host's containerd's, or else the preset's."""
    layout = preset.on(windows=windows)
    found = Directories(layout.conf_dir, [layout.bin_dir])
    has_its_own = preset.runs_daemon or not preset.has_kubernetes  # k3s, RKE2 and ctr do.
    if not (has_its_own or (conf_dir and bin_dir)):
        try:
            found = of_this_host(windows=windows) or found
        except SetupError as error:
            raise SetupError(f"{error}; correct that, or pass --conf-dir and --bin-dir") from error
    return Directories(conf_dir or found.conf_dir, [bin_dir] if bin_dir else found.bin_dirs)


def of_this_host(*, windows: bool) -> Directories | None:
    """None if there is no containerd, or none that serves kubelet. Raises SetupError."""
    if windows:
        home = os.path.join(os.environ.get("PROGRAMFILES", r"C:\Program Files"), "containerd")
        usual, program = os.path.join(home, "config.toml"), os.path.join(home, "containerd.exe")
        cni = os.path.join(home, "cni")
        defaults = Directories(os.path.join(cni, "conf"), [os.path.join(cni, "bin")])
    else:
        usual, program = LINUX_CONFIG, "containerd"
        defaults = Directories("/etc/cni/net.d", ["/opt/cni/bin"])
    running = list(_command_lines())
    for words in running or [[program]]:
        if os.path.exists(path := _config_flag(words) or usual):
            if found := read(path, defaults, words[0]):
                return found
        elif windows and (running or os.path.exists(program)):
            return defaults
    return None


def read(path: str, defaults: Directories, program: str = "containerd") -> Directories | None:
    """None if the file turns off CRI, as Docker's does."""
    configs = list(_with_imports(path))
    # Where several files have the plugin's section, 1.x takes the last whole, and 2.x merges them.
    is_merged = _version(configs[0][1]) >= 3 or (len(configs) > 1 and _major(program) >= 2)
    keys: dict[str, Any] = {}
    for source, config in configs:
        with reading(source):
            if set(config["disabled_plugins"].texts()) & set(_PLUGINS.values()):
                return None
            if (plugin := _plugin(config, _version(configs[0][1]))).value is not None:
                keys = (keys if is_merged else {}) | _cni_keys(plugin["cni"], _version(config))
    bin_dirs = [keys["bin_dir"]] if keys.get("bin_dir") else keys.get("bin_dirs")
    return Directories(keys.get("conf_dir") or defaults.conf_dir, bin_dirs or defaults.bin_dirs)


def _with_imports(path: str) -> Iterator[tuple[str, Field]]:
    """In the order in which containerd loads them: a later file wins."""
    pending = [os.path.normpath(path)]
    for each in pending:
        with reading(each):
            try:
                config = Field(tomllib.loads(text.read(each)))
            except (tomllib.TOMLDecodeError, RecursionError) as error:
                raise ConfigError(f"not valid TOML: {error}") from error
            _version(config)
            for name in config["imports"].texts():
                pattern = os.path.normpath(os.path.join(os.path.dirname(each), name))
                matches = sorted(glob.glob(pattern)) if "*" in pattern else [pattern]
                pending += [match for match in matches if match not in pending]
        yield each, config


def _version(config: Field) -> int:
    return config["version"].number(0, 99) if config["version"] else 0


def _plugin(config: Field, main_version: int) -> Field:
    """An imported file seldom states a version. 2.x also migrates an older file's section."""
    version = min(_version(config) or max(main_version, 1), max(_PLUGINS))
    oldest = version if _version(config) else 1
    sections = [config["plugins"][_PLUGINS[each]] for each in range(version, oldest - 1, -1)]
    return next((each for each in sections if each["cni"]), sections[0])


def _cni_keys(cni: Field, version: int) -> dict[str, Any]:
    keys: dict[str, Any] = {key: _path(cni[key]) for key in ("conf_dir", "bin_dir") if cni[key]}
    if cni["bin_dirs"]:
        keys["bin_dirs"] = [_path(each) for each in cni["bin_dirs"].items()]
    if version < 3 and keys.get("bin_dir"):  # As 2.x migrates it.
        keys["bin_dirs"] = [keys.pop("bin_dir")]
    return keys


def _path(field: Field) -> str:
    """In one spelling, since installed.json lists files by path: `c:/opt` is `C:\\opt`."""
    if not (path := field.text()):
        return ""
    if not os.path.isabs(path):
        raise field.error(f"{path!r} is not an absolute path")
    drive, rest = os.path.splitdrive(os.path.normpath(path))
    return drive.upper() + rest if drive else files.on_system_drive(rest)


def _major(program: str) -> int:
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run([program, "--version"], capture_output=True, timeout=10)
        if match := re.search(rb" v?(\d+)\.\d+\.", done.stdout):
            return int(match[1])
    return 2


def _config_flag(words: Sequence[str]) -> str | None:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name in ("--config", "-config", "-c"):
            return value if equals else following
    return None


def _command_lines() -> Iterator[list[str]]:
    """Of the Windows service, or of root's containerd processes that see our files."""
    if sys.platform == "win32":
        from flannel.daemon import service

        if words := service.arguments("containerd"):
            yield words
    else:
        for process in processes.privileged("mnt"):
            with suppress(OSError):  # It has ended.
                if (process / "comm").read_bytes() == b"containerd\n":
                    yield [str(process / "exe"), *processes.strings(process / "cmdline")[1:]]
