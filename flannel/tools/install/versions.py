"""A directory for each version, so that an upgrade touches no file that is in use."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from cni import files, text
from cni.config import Field
from cni.plugins import LAUNCHED
from flannel import build
from flannel.errors import SetupError
from flannel.inputs.reading import reading
from flannel.tools.install import interpreter

RUNNER = """\
# python -I -S run.py flanneld|pyflannel [ARGUMENT]...
import sys
sys.dont_write_bytecode = True  # On a full disk it is cut short, and then nothing starts.
import importlib, os, site
site.addsitedir(os.path.join(os.path.dirname(os.path.abspath(__file__)), "lib"))
sys.exit(importlib.import_module("flannel.cli." + sys.argv.pop(1)).main())
"""
_MARK = "version.json"  # Written last.
_FIRST_PLUGINS = ("flannel", "host-local", "sdnbridge", "sdnoverlay", "win-bridge", "win-overlay")
# Compiles what will be imported. Python does not notice when a full disk cuts its bytecode short.
_WARM_UP = """\
import compileall, contextlib, importlib, marshal, pathlib, site, sys
home, modules = pathlib.Path(sys.argv[1]), sys.argv[2:]
def remove_torn():
    found = False
    for path in home.rglob("__pycache__/*.pyc"):
        try:
            marshal.loads(path.read_bytes()[16:])
        except (EOFError, ValueError, TypeError):
            path.unlink()
            found = True
    return found
remove_torn()
site.addsitedir(str(home / "lib"))
for name in ("cni", "hns", "vxlan"):
    compileall.compile_dir(home / "lib" / name, quiet=2)
try:
    importlib.import_module("cni.resident.server").import_plugins()
    for name in modules:
        with contextlib.suppress(ImportError):  # Another version may not have it.
            importlib.import_module(name)
finally:
    if remove_torn():
        sys.exit("the disk is full")
"""
_SYSTEM = "windows" if sys.platform == "win32" else "linux"
_DAEMON_MODULES = (
    *("flannel.cli.flanneld", "flannel.stores.kubernetes", "flannel.stores.file", "httpcore2"),
    *(f"flannel.backends.{_SYSTEM}.{backend}" for backend in ("vxlan", "host_gw")),
    "flannel.daemon.health_port",
)


class Version(NamedTuple):
    """One copy of pyflannel on the node, and the Python that runs it."""

    directory: Path
    build: str
    python: str
    has_daemon: bool
    plugins: Sequence[str] = LAUNCHED

    @classmethod
    def of_this_program(cls, home: Path, *, with_python: bool, with_daemon: bool) -> "Version":
        name, python = build.build_id(), interpreter.executable()
        contents = [sys.version, with_python or python]
        if with_daemon:
            contents += sorted(f"{d.name} {d.version}" for d in _dependencies())
        directory = (
            home / "versions" / f"{name}-{hashlib.sha256(repr(contents).encode()).hexdigest()[:6]}"
        )
        if with_python:
            python = str(interpreter.executable_in(directory / "python"))
        return cls(directory, name, python, with_daemon)

    @classmethod
    def installed(cls, home: Path, name: str) -> "Version":
        path = home / "versions" / name / _MARK
        with reading(str(path)):
            mark = Field(text.parse_json(path.read_bytes(), str(path)))
            build_id, python = (mark[key].required().text() for key in ("build", "python"))
            plugins = mark["plugins"].texts() or _FIRST_PLUGINS
        return cls(path.parent, build_id, python, (path.parent / "run.py").exists(), plugins)

    @property
    def lib(self) -> Path:
        return self.directory / "lib"

    @property
    def has_own_python(self) -> bool:
        return Path(self.python).is_relative_to(self.directory)

    @property
    def is_first_release(self) -> bool:
        """Its bridge maps no ports, and each of its pods has base chains of its own."""
        return self.plugins == _FIRST_PLUGINS

    @property
    def is_staged(self) -> bool:
        return (self.directory / _MARK).exists()

    def command(self, program: str) -> list[str]:
        return [self.python, "-I", "-S", str(self.directory / "run.py"), program]

    def stage(self) -> None:
        """Copy this program here, and see that the copy runs."""
        shutil.rmtree(self.directory, ignore_errors=True)
        try:
            self._copy()
            self.try_out()
        except BaseException:
            shutil.rmtree(self.directory, ignore_errors=True)
            raise
        if sys.platform == "linux":
            interpreter.flush(self.directory)
        mark = json.dumps(
            {"build": self.build, "python": self.python, "plugins": self.plugins}
        ).encode()
        files.replace(str(self.directory / _MARK), mark, 0o644, durable=True)

    def _copy(self) -> None:
        sources = {path: build.ROOT / path for path in build.sources()}
        distributions = _dependencies() if self.has_daemon else []
        for distribution in distributions:
            listed = (each for each in distribution.files or () if ".." not in each.parts)
            sources |= {Path(each): Path(each.locate()) for each in listed if each.suffix != ".pyc"}
        interpreter.copy_files(sources, self.lib)
        if self.has_daemon:
            interpreter.write(self.directory / "run.py", RUNNER.encode())
            about = metadata.distribution("pyflannel").read_text("METADATA") or ""  # For `install`.
            interpreter.write(self.lib / "pyflannel-0.dist-info/METADATA", about.encode())
        if self.has_own_python:
            interpreter.copy_this(self.directory / "python")

    def try_out(self, daemon_flags: Collection[str] = ()) -> None:
        """That also compiles the copy, which itself never writes bytecode."""
        modules = _DAEMON_MODULES if self.has_daemon else ()
        commands = [[self.python, "-I", "-S", "-c", _WARM_UP, str(self.directory), *modules]]
        if self.has_daemon:
            commands.append([*self.command("flanneld"), *daemon_flags, "--version"])
        if not os.path.exists(self.python):
            raise SetupError(f"the copy in {self.directory} needs {self.python}, which is gone")
        for command in commands:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
            if done.returncode:
                reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise SetupError(f"the copy in {self.directory} does not run: {reason}")


def unused(home: Path, kept: Collection[str]) -> list[Path]:
    return [each for each in sorted(home.glob("versions/*")) if each.name not in kept]


def remove(directory: Path) -> bool:
    """False if some of it is in use. What is left no longer counts as staged."""
    files.remove(str(directory / _MARK))
    shutil.rmtree(directory, ignore_errors=True)
    return not directory.exists()


def _dependencies() -> list[metadata.Distribution]:
    """Ours and theirs. One that is for another system is not installed, and so not found."""
    found: dict[str, metadata.Distribution] = {}
    wanted = list(metadata.requires("pyflannel") or ())
    for requirement in wanted:
        name = re.split(r"[^\w.-]", requirement)[0]
        with suppress(metadata.PackageNotFoundError):
            each = metadata.distribution(name)
            if not re.search(r"\bextra\b", requirement) and each.name not in found:
                found[each.name] = each
                wanted += each.requires or ()
    return list(found.values())
