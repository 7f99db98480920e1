"""Text and JSON as people's editors save them. Every file that we read comes through here."""

import json
import re
from typing import Any

from cni.errors import CniError, Code
from cni.limits import DEEPEST, LARGEST_FILE, too_large

_NO_BREAK_SPACE = "\u00a0"
# A string that is never closed matches too, or each quote inside it would start another search.
_STRING_OR_NO_BREAK_SPACE = r'("[^"\\]*(?:\\.[^"\\]*)*"?)|\u00a0'

# By what stands where the parser stopped.
_FIXES = (
    (r",\s*[]}]", "remove the trailing comma"),
    (r"//|/\*|#", "remove the comment"),
    ("['\u2018\u2019\u201c\u201d]", 'use straight double quotes (")'),
    (r"\\", "double each backslash, or use /"),
    (r"$", "it ends too soon: it is empty, or lacks a closing bracket"),
    (r"[<%$]|\{\{", "replace the placeholder with a value"),
)


def decode(data: bytes, source: str, limit: int = LARGEST_FILE) -> str:
    """Decode UTF-8 with or without a byte-order mark, or Windows PowerShell's UTF-16."""
    if len(data) > limit:
        raise CniError(Code.DECODING_FAILURE, too_large(source, limit))
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        message = f"{source} is not valid text at byte {error.start}; save it as UTF-8"
        raise CniError(Code.DECODING_FAILURE, message) from error


def read(path: str, limit: int = LARGEST_FILE) -> str:
    with open(path, "rb") as file:
        return decode(file.read(limit + 1), path, limit)


def parse_json(data: bytes, source: str, limit: int = LARGEST_FILE) -> dict[str, Any]:
    text = decode(data, source, limit)
    if _NO_BREAK_SPACE in text:  # Microsoft's own samples are indented with it.
        text = re.sub(_STRING_OR_NO_BREAK_SPACE, lambda match: match[1] or " ", text)
    try:
        document = _DECODER.decode(text)
        # The usual config has too few brackets to be worth a walk.
        is_too_deep = text.count("{") + text.count("[") > DEEPEST and depth_of(document) > DEEPEST
    except RecursionError:
        is_too_deep = True
    except ValueError as error:
        problem = _explained(error) if isinstance(error, json.JSONDecodeError) else error
        raise CniError(Code.DECODING_FAILURE, f"{source} is not valid JSON: {problem}") from error
    if is_too_deep:
        raise CniError(Code.DECODING_FAILURE, f"{source} is nested more than {DEEPEST} deep")
    if not isinstance(document, dict):
        raise CniError(Code.DECODING_FAILURE, f"{source} must be a JSON object")
    return document


def depth_of(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth_of, value), default=0) if isinstance(value, list) else 0


def _finite(written: str) -> float:
    """Parse a number, and refuse NaN and Infinity: Go and HNS could not read them back."""
    if not abs(number := float(written)) < float("inf"):
        raise ValueError(f"{written:.100} is not a finite number")
    return number


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    if len(document) < len(pairs):
        for key, value in pairs:
            if value != document[key]:
                raise ValueError(f"{key!r:.100} is given twice in one object; keep one")
    return document


_DECODER = json.JSONDecoder(
    object_pairs_hook=_unambiguous, parse_float=_finite, parse_constant=_finite
)


def _explained(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    # Python 3.13 points at a trailing comma, and earlier ones at the bracket after it.
    if before.endswith(",") and after.startswith(("}", "]")):
        error = json.JSONDecodeError(error.msg, error.doc, len(before) - 1)
        after = error.doc[error.pos :]
    fix = next((f"; {fix}" for pattern, fix in _FIXES if re.match(pattern, after)), "")
    return f"line {error.lineno}, column {error.colno}{fix or f': {error.msg}'}"
