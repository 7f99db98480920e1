"""Windows refuses to replace or remove a file that another process has open."""

import errno
import os

import pytest

from cni import files

CHANGES = [
    ("replace", lambda path: files.replace(path, b"new", 0o600), b"new"),
    ("unlink", files.remove, None),
]


def refuse(monkeypatch, function, path, winerror, times, meanwhile=lambda: None):
    real, refusals = getattr(os, function), []

    def refusing(*paths):
        if paths[-1] != path or len(refusals) == times:
            return real(*paths)
        refusals.append(error := PermissionError(errno.EACCES, "in use", path))
        error.winerror = winerror
        meanwhile()
        raise error

    monkeypatch.setattr(os, function, refusing)
    return refusals


@pytest.fixture
def path(tmp_path):
    (tmp_path / "subnet.env").write_bytes(b"old")
    return str(tmp_path / "subnet.env")


@pytest.mark.parametrize("winerror", [5, 32])
@pytest.mark.parametrize(("function", "change", "outcome"), CHANGES)
def test_a_short_use_is_waited_out(path, monkeypatch, function, change, outcome, winerror):
    refusals = refuse(monkeypatch, function, path, winerror, times=3)
    change(path)
    assert (files.read(path), len(refusals)) == (outcome, 3)


@pytest.mark.parametrize(("winerror", "attempts"), [(32, 3), (None, 1)])
@pytest.mark.parametrize(("function", "change", "outcome"), CHANGES)
def test_the_wait_ends_and_other_errors_get_none(
    path, monkeypatch, clock, tmp_path, function, change, outcome, winerror, attempts
):
    refusals = refuse(monkeypatch, function, path, winerror, 99, lambda: clock(0.7))
    with pytest.raises(PermissionError):
        change(path)
    assert (files.read(path), len(refusals), os.listdir(tmp_path)) == (
        b"old",
        attempts,
        ["subnet.env"],
    )
