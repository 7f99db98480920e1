"""The lock files of the image and the zip, against pyproject.toml and the wheels' own metadata."""

import hashlib
import re
import tomllib
import zipfile
from importlib.metadata import PathDistribution

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from tests.support.tools import ROOT, installed

PIN = re.compile(r"([a-z0-9-]+)==(\S+)((?: +--hash=sha256:[0-9a-f]{64})+)")
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# For each system: its markers, and the file and pattern that say which Python it ships.
SYSTEMS = {
    "linux": (
        {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"},
        ("deploy/linux.Dockerfile", r"FROM python:(\d+\.\d+)"),
    ),
    "windows": (
        {"sys_platform": "win32", "platform_system": "Windows", "os_name": "nt"},
        ("scripts/install-tools", r"win-64 python=(\d+\.\d+)"),
    ),
}

pytestmark = pytest.mark.parametrize("system", SYSTEMS)


def pins(system):
    """Each package's version and hashes."""
    content = (ROOT / f"deploy/requirements-{system}.txt").read_text()
    assert "://" not in content
    found = {}
    for line in content.replace("\\\n", "").splitlines():
        if not line.lstrip().startswith("#"):
            pin = PIN.fullmatch(line)
            assert pin, f"not an exact version with hashes: {line}"
            found[pin[1]] = pin[2], re.findall("[0-9a-f]{64}", pin[3])
    return found


def needed_on(system, requirements, extras=()):
    markers, (path, pattern) = SYSTEMS[system]
    python = re.search(pattern, (ROOT / path).read_text())[1]
    markers = markers | {"python_version": python, "python_full_version": f"{python}.0"}
    return [
        each
        for each in map(Requirement, requirements)
        if not each.marker
        or any(each.marker.evaluate(markers | {"extra": extra}) for extra in ("", *extras))
    ]


def check_is_met(requirement, locked):
    name = canonicalize_name(requirement.name)
    assert name in locked, f"{name} is not locked: run `make lock`"
    assert locked[name][0] in requirement.specifier, f"{requirement} is not met: run `make lock`"
    return name


def requirements_of(name, version, hashes):
    for wheel in installed("wheels").glob("*.whl"):
        is_named = parse_wheel_filename(wheel.name)[0] == name
        if is_named and hashlib.sha256(wheel.read_bytes()).hexdigest() in hashes:
            with zipfile.ZipFile(wheel) as archive:
                (info,) = (p for p in zipfile.Path(archive).iterdir() if ".dist-info" in p.name)
                distribution = PathDistribution(info)
                assert distribution.version == version
                return distribution.requires or []
    pytest.fail(f"no wheel in .tools/wheels has a hash that is locked for {name}")


def test_the_lock_file_satisfies_pyproject(system):
    needed = needed_on(system, PROJECT["dependencies"])
    assert needed
    for requirement in needed:
        check_is_met(requirement, pins(system))


def test_the_lock_file_has_all_that_is_needed_and_nothing_else(system):
    locked, reached = pins(system), set()
    waiting = needed_on(system, PROJECT["dependencies"])
    while waiting:
        requirement = waiting.pop()
        name = check_is_met(requirement, locked)
        if (entry := (name, frozenset(requirement.extras))) not in reached:
            reached.add(entry)
            waiting += needed_on(system, requirements_of(name, *locked[name]), requirement.extras)
    assert {name for name, _ in reached} == set(locked)
