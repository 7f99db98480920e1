"""A copy of Python that needs nothing of the host: not a Python, nor on Linux even a C library."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from cni import files
from flannel.errors import SetupError

_NOT_NEEDED = {"__pycache__", "site-packages", "dist-packages", "ensurepip", "idlelib", "lib2to3"}
_NOT_NEEDED |= {"pydoc_data", "test", "tests", "tkinter", "turtledemo", "venv"}
_NOT_NEEDED_STEMS = ("_test", "_tkinter", "tcl8", "tk8", "config-3", "sitecustomize")
# Windows has these itself, and a copy beside a program would come first.
_OF_WINDOWS = ("api-ms-", "ucrtbase")


def executable() -> str:
    """The interpreter itself: a virtual environment's leads to it, on Windows by a new process."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def executable_in(directory: Path) -> Path:
    return directory / ("python.exe" if sys.platform == "win32" else "bin/python")


def check_copyable() -> None:
    if sys.platform == "linux" and not shutil.which("patchelf"):
        raise SetupError("copying Python needs the patchelf program: install the patchelf package")


def copy_this(target: Path) -> None:
    if sys.platform == "win32":
        copy_files(of_windows(Path(sys.base_prefix)), target)
    else:
        _copy_linux(target)


def of_windows(home: Path) -> dict[Path, Path]:
    """A Windows Python's files, as python.org or conda-forge lays them out, by their new names."""
    programs = [home / "python.exe", *home.glob("*.dll"), *home.glob("Library/bin/*.dll")]
    wanted = (p for p in programs if not p.name.startswith(_OF_WINDOWS + _NOT_NEEDED_STEMS))
    licences = filter(Path.is_file, home.glob("LICENSE*"))  # On Windows, `licenses/` matches too.
    found = {Path(path.name): path for path in (*wanted, *licences)}
    return found | _tree(home / "DLLs", Path("DLLs")) | _tree(home / "Lib", Path("Lib"))


def copy_files(sources: Mapping[Path, Path], target: Path) -> None:
    for name, source in sources.items():
        write(target / name, source.read_bytes(), 0o755 if os.access(source, os.X_OK) else 0o644)


def write(path: Path, content: bytes, mode: int = 0o644) -> None:
    """With our own permissions, not the source's."""
    files.make_directories(str(path.parent))
    files.create(str(path), content, mode)


def flush(directory: Path) -> None:
    """A power cut must not leave launchers that lead to empty files."""
    subprocess.run(["sync", "-f", directory], check=False)


def _copy_linux(target: Path) -> None:
    lib, python = target / "lib", executable_in(target)
    standard = Path(sys.platlibdir, f"python{sysconfig.get_python_version()}")
    sources = _tree(Path(sysconfig.get_path("stdlib")), standard)
    sources[python.relative_to(target)] = Path(executable())
    programs = {name: path for name, path in sources.items() if name.suffix == ".so"}
    programs[python.relative_to(target)] = Path(executable())
    loader = Path(_output("patchelf", "--print-interpreter", executable()).strip())
    listing = _output("ldd", *programs.values())
    libraries = {
        Path("lib", name): Path(at) for name, at in re.findall(r"(\S+) => (/.*) \(", listing)
    }
    libraries.pop(Path("lib", loader), None)
    copy_files(sources | libraries | {Path("lib", loader.name): loader}, target)
    # A library with a search path of its own would not inherit the program's.
    redirected = [
        name for name in libraries if _output("patchelf", "--print-rpath", target / name).strip()
    ]
    _output(
        "patchelf",
        "--force-rpath",
        "--set-rpath",
        lib,
        *(target / name for name in (*programs, *redirected)),
    )
    _output("patchelf", "--set-interpreter", lib / loader.name, python)


def _tree(root: Path, name: Path) -> dict[Path, Path]:
    found: dict[Path, Path] = {}
    for directory, folders, names in os.walk(root):
        folders[:] = filter(_is_needed, folders)
        paths = (Path(directory, each) for each in filter(_is_needed, names))
        found |= {name / path.relative_to(root): path for path in paths if path.is_file()}
    return found


def _is_needed(name: str) -> bool:
    return (
        name not in _NOT_NEEDED and not name.startswith(_NOT_NEEDED_STEMS) and name[-4:] != ".pdb"
    )


def _output(*command: str | Path) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise SetupError(f"cannot copy Python: {command[0]} failed: {done.stderr.strip()}")
    return done.stdout
