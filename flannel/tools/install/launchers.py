"""The plugins' executables: a few lines that hand the call to the server, or else run it."""

import os
import shlex
import sys
from typing import Literal

from cni.plugins import EXECUTABLES
from cni.resident.channel import address_beside
from flannel import build
from flannel.tools.config.presets import PRESETS
from flannel.tools.install.ledger import Ledger
from flannel.tools.install.versions import Version

_SCRIPT = """\
# A CNI plugin, written by `pyflannel install`.
import sys
sys.dont_write_bytecode = True
sys.path += [{resident!a}, {lib!a}]
from launcher import main  # Not by way of its packages, which would add a twentieth to an ADD.
main({plugin!a}, {build!a}, {address!a})
"""
_LONGEST_FIRST_LINE = 127  # For kernels before 5.1.


def paths(bin_dir: str) -> dict[str, str]:
    suffix = ".exe" if sys.platform == "win32" else ""
    return {plugin: os.path.join(bin_dir, plugin + suffix) for plugin in EXECUTABLES}


def usual_directories() -> list[str]:
    """An install keeps its record where it first was, also when the runtime's directory moves."""
    return [preset.on(windows=sys.platform == "win32").bin_dir for preset in PRESETS.values()]


def states(bin_dir: str) -> dict[str, Literal["current", "outdated", "foreign"]]:
    """Of those that `install` placed. One is outdated if it is of another build than this."""
    ledger = Ledger.first_of([bin_dir, *usual_directories()])
    is_current = any(name.startswith(build.build_id()) for name in ledger.versions[:1])
    return {
        plugin: "foreign" if not ledger.is_ours(path) else "current" if is_current else "outdated"
        for plugin, path in paths(os.path.abspath(bin_dir)).items()
        if path in ledger.placed and os.path.lexists(path)
    }


def render(plugin: str, version: Version, subnet_file: str) -> bytes:
    address = address_beside(subnet_file)
    script = _SCRIPT.format(
        resident=str(version.lib / "cni/resident"),
        lib=str(version.lib),
        plugin=plugin,
        build=version.build,
        address=address,
    )
    return _executable(version.python, script.encode())


if sys.platform == "win32":

    def _executable(python: str, script: bytes) -> bytes:
        """As pip makes them: distlib's program, a line that names Python, and a zip."""
        import io
        import zipfile
        from importlib.resources import files

        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            archive.writestr(zipfile.ZipInfo("__main__.py"), script)
        program = files("distlib") / ("t64-arm.exe" if "ARM64" in sys.version else "t64.exe")
        return program.read_bytes() + f'#!"{python}" -I -S\n'.encode() + packed.getvalue()

else:

    def _executable(python: str, script: bytes) -> bytes:
        first_line = os.fsencode(f"#!{python} -IS\n")
        if len(first_line) <= _LONGEST_FIRST_LINE and len(first_line.split()) == 2:
            return first_line + script
        # The kernel cannot read that line, so the shell starts Python.
        command = shlex.join([python, "-IS", "-c", script.decode()])
        return os.fsencode(f"#!/bin/sh\nexec {command}\n")
