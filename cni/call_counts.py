"""Counts of ADDs and DELs, in a small file that every plugin process on the node adds to.

A daemon that serves metrics makes the file. Without the file, nothing is counted.
"""

import os
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from cni import files
from cni.errors import Code

SUFFIX = ".calls"
BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, float("inf"))

_RESULTS: dict[int | None, str] = {None: "ok", Code.TRY_AGAIN_LATER: "try-again"}
_KINDS = [(verb, result) for verb in ("ADD", "DEL") for result in ("ok", "try-again", "error")]
_ROW = struct.Struct(f"<{len(BUCKETS)}Qd")  # The calls in each bucket, and their seconds in all.
_SIZE = len(_KINDS) * _ROW.size
_LOCKED_BYTE = _SIZE  # Past the data, since Windows lets nobody else read a locked byte.
_MOST_TRIES, _PAUSE_SECONDS = 50, 0.002


class Counts(NamedTuple):
    command: str
    result: str
    calls: list[int]  # For each of BUCKETS, those that no earlier bucket holds.
    seconds: float


def path_beside(subnet_file: str) -> str:
    return os.path.splitext(subnet_file)[0] + SUFFIX


def start(path: str) -> None:
    """Turn counting on. The counts of an earlier daemon stay."""
    if len(files.read(path) or b"") != _SIZE:
        files.replace(path, bytes(_SIZE), 0o600)


def add(path: str, command: str, error_code: int | None, seconds: float) -> None:
    """Count one call. A pod never fails for this, nor waits long for a process that was stopped."""
    result = _RESULTS.get(error_code, "error")
    if (command, result) not in _KINDS or not os.path.exists(path):
        return
    with suppress(OSError, OverflowError, struct.error):
        for _ in range(_MOST_TRIES):
            with suppress(BlockingIOError), files.locked(path, _LOCKED_BYTE, wait=False) as file:
                _add_to_row(file, _KINDS.index((command, result)), seconds)
                return
            time.sleep(_PAUSE_SECONDS)


def read(path: str) -> Iterator[Counts]:
    content = files.read(path) or b""
    if len(content) == _SIZE:
        for kind, (*calls, seconds) in zip(_KINDS, _ROW.iter_unpack(content), strict=True):
            yield Counts(*kind, calls, seconds)


def _add_to_row(descriptor: int, index: int, seconds: float) -> None:
    # Not os.read, which on Windows would take the file for text.
    with open(descriptor, "r+b", buffering=0, closefd=False) as file:
        file.seek(index * _ROW.size)
        *calls, total = _ROW.unpack(file.read(_ROW.size))
        calls[next(at for at, bound in enumerate(BUCKETS) if seconds <= bound)] += 1
        file.seek(index * _ROW.size)
        file.write(_ROW.pack(*calls, total + seconds))
