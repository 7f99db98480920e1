"""Reading containerd's config.toml for its CNI directories."""

import subprocess
import tomllib

import pytest

from flannel.errors import SetupError
from flannel.tools.config import containerd
from flannel.tools.config.containerd import Directories
from flannel.tools.config.presets import PRESETS
from flannel.tools.survey import layout
from tests.support.tools import program

DEFAULTS = Directories("/default/conf", ["/default/bin"])
CRI = '[plugins."io.containerd.grpc.v1.cri".cni]\n'
RUNTIME = "[plugins.'io.containerd.cri.v1.runtime'.cni]\n"
BOTH = "conf_dir = '/c'\nbin_dir = '/b'\n"


def read(directory, content, program="containerd", **imported):
    for name, text in (imported | {"config": content}).items():
        (directory / f"{name}.toml").write_text(text)
    return containerd.read(str(directory / "config.toml"), DEFAULTS, program)


@pytest.mark.parametrize(
    ("content", "found"),
    [
        ("", DEFAULTS),
        (f"[plugins.cri.cni]\n{BOTH}", ("/c", ["/b"])),
        (f"version = 2\n{CRI}{BOTH}", ("/c", ["/b"])),
        (f"\ufeffversion = 2\n{CRI}{BOTH}".replace("\n", "\r\n"), ("/c", ["/b"])),
        (f"version = 2\n{CRI}conf_dir = '/c//d/'\nbin_dir = ''", ("/c/d", ["/default/bin"])),
        (f"version = 3\n{RUNTIME}{BOTH}", ("/c", ["/b"])),
        (
            f"version = 4\n{RUNTIME}bin_dir = ''\nbin_dirs = ['/1', '/2']",
            (DEFAULTS[0], ["/1", "/2"]),
        ),
        (f"version = 3\n{CRI}{BOTH}", DEFAULTS),
        ('disabled_plugins = ["cri"]', None),
    ],
)
def test_each_version_has_its_own_section(tmp_path, content, found):
    assert read(tmp_path, content) == found


def test_imports_are_merged_in_order_and_may_form_a_circle(tmp_path):
    main = f"version = 3\nimports = ['*0.toml']\n{RUNTIME}conf_dir = '/c'\nbin_dirs = ['/b']"
    first = f"imports = ['config.toml']\n{RUNTIME}bin_dirs = ['/first']"
    last = f"version = 2\n{CRI}bin_dir = '/last'"
    assert read(tmp_path, main, a10=first) == ("/c", ["/first"])
    assert read(tmp_path, main, a20=last) == ("/c", ["/last"])


def test_containerd_1_takes_the_last_section_whole(tmp_path):
    main, more = f"version = 2\nimports = ['more.toml']\n{CRI}{BOTH}", f"{CRI}bin_dir = '/more'"
    (newer := tmp_path / "containerd").write_text("#!/bin/sh\necho containerd x v2.1.4 abc")
    newer.chmod(0o755)
    assert read(tmp_path, main, newer, more=f"version = 2\n{more}") == ("/c", ["/more"])
    real = program("containerd")
    dump = subprocess.check_output([real, "-c", tmp_path / "config.toml", "config", "dump"])
    plugins = tomllib.loads(dump.decode())["plugins"].values()
    (cni,) = (each["cni"] for each in plugins if "cni" in each)
    conf_dir = cni["conf_dir"] if cni["conf_dir"] == "/c" else DEFAULTS.conf_dir
    assert read(tmp_path, main, real) == (conf_dir, cni.get("bin_dirs", [cni["bin_dir"]]))


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("version = ", "config.toml: not valid TOML"),
        ("imports = ['gone.toml']", "cannot read .*gone.toml"),
        (f"version = 2\n{CRI}bin_dir = 3", "cni.bin_dir: 3 is not text"),
        (f"version = 2\n{CRI}bin_dir = 'bin'", "'bin' is not an absolute path"),
    ],
)
def test_a_bad_file_is_named(tmp_path, content, named):
    with pytest.raises(SetupError, match=named):
        read(tmp_path, content)


def test_on_windows_its_defaults_count_once_it_is_installed(tmp_path, monkeypatch):
    def found(preset="kubeadm"):
        return containerd.directories(PRESETS[preset], None, None, windows=True)

    monkeypatch.setenv("PROGRAMFILES", str(tmp_path))
    monkeypatch.setattr(containerd, "_command_lines", list)
    assert found() == (r"C:\etc\cni\net.d", [r"C:\opt\cni\bin"])
    (home := tmp_path / "containerd").mkdir()
    (home / "containerd.exe").touch()
    assert found() == (f"{home}/cni/conf", [f"{home}/cni/bin"])
    assert layout.find(None, None, windows=True) == (found(), "")
    assert found("rke2").bin_dirs == [r"C:\var\lib\rancher\rke2\bin"]
    (home / "config.toml").write_text("[")
    with pytest.raises(SetupError, match="or pass --conf-dir and --bin-dir"):
        found()
    assert "not valid TOML" in layout.find(None, None, windows=True)[1]
    assert layout.find("/c", "/b", windows=True) == (("/c", ["/b"]), "")
