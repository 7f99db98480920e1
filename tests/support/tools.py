"""What the tests need from the machine. A lack skips the test, and under CI fails it."""

import os
import re
import shutil
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools"
OUR_BIN = Path(sys.executable).parent
GO_PLUGINS = Path("/usr/lib/cni")
CORPUS = Path(os.environ["PYFLANNEL_CORPUS"]) if os.environ.get("PYFLANNEL_CORPUS") else None
PATH = os.pathsep.join(
    [os.environ["PATH"], "/usr/sbin", "/sbin", "/usr/lib/wine", str(TOOLS / "kubernetes/bin")]
)


def lacking(what):
    message = f"needs {what}"
    if os.environ.get("CI"):
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def program(*names):
    found = filter(None, (shutil.which(name, path=PATH) for name in names))
    return next(found, None) or lacking(f"{Path(names[0]).name}, which `make test` installs")


def installed(name):
    if not (TOOLS / f"{name}.done").exists():
        lacking(f".tools/{name}, which `make test` installs")
    return TOOLS / name


def corpus_files(pattern, keep=lambda path: True):
    """Parameters for a test that replays upstream's files, which are not part of this project."""
    if CORPUS is None:
        return [pytest.param(None, marks=pytest.mark.skip(reason="PYFLANNEL_CORPUS is not set"))]
    paths = sorted(filter(keep, CORPUS.glob(pattern)))
    assert paths, f"{CORPUS} has no {pattern}"
    return [pytest.param(path, id=path.name) for path in paths]


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def eventually(condition, seconds=20, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s\n{explain()}"
        time.sleep(0.02)
    return value
