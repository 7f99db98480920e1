"""The public names. Later releases keep them, so interface.txt may only grow."""

import dataclasses
import enum
import inspect
import re
import zipfile
from pathlib import Path

import pytest

import cni
import flannel
import hns
import hns.testing
import vxlan
from tests.support.tools import ROOT

PACKAGES = (cni, flannel, hns, vxlan)
MADE_BY_THE_CLIENT = (hns.V1, hns.OpenNamespace)


def parameters(function):
    """How it is called, without annotations or the values of defaults."""
    shown = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else ...
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(shown)).replace("Ellipsis", "...")


def members(kind):
    if issubclass(kind, enum.Enum):
        return [f"{each.name} = {each.value}" for each in kind]
    ours = [base for base in kind.__mro__ if base.__module__.split(".")[0] != "builtins"]
    named = {name for base in ours for name in vars(base) if not name.startswith("_")}
    if dataclasses.is_dataclass(kind):
        named -= {each.name for each in dataclasses.fields(kind)}
    named -= set(getattr(kind, "_fields", ()))
    found = ((name, getattr(kind, name)) for name in sorted(named))
    return [name + (parameters(each) if callable(each) else "") for name, each in found]


def interface():
    for package in (*PACKAGES, hns.testing):
        for name in package.__all__:
            each, full = getattr(package, name), f"{package.__name__}.{name}"
            is_class = inspect.isclass(each)
            is_plain = is_class and issubclass(each, (Exception, enum.Enum, *MADE_BY_THE_CLIENT))
            yield full + (f" < {each.__base__.__name__}" if is_plain else parameters(each))
            yield from (f"{full}.{member}" for member in (members(each) if is_class else ()))


def test_it_is_as_pinned():
    assert list(interface()) == Path(__file__).with_name("interface.txt").read_text().splitlines()


def test_every_name_is_documented():
    page = (ROOT / "docs/library.md").read_text()
    words = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", page, re.S))))
    names = {re.match(r"[\w.]+", line)[0].rpartition(".")[2] for line in interface()}
    assert names - words - set(cni.Code.__members__) == set()


@pytest.mark.parametrize("package", PACKAGES)
def test_the_wheel_is_pure_and_typed(wheel, package):
    assert wheel.name.endswith("-py3-none-any.whl")
    assert f"{package.__name__}/py.typed" in zipfile.ZipFile(wheel).namelist()
