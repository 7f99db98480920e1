"""Text and JSON as people's editors save them. Every file that we read comes through here."""

import codecs
import json
import re
from typing import Any

from cni.errors import CniError, Code

_NO_BREAK_SPACE = "\u00a0"
_STRING_OR_NO_BREAK_SPACE = r'("(?:[^"\\]|\\.)*")|\u00a0'

# By what stands where the parser stopped.
_FIXES = (
    (r",\s*[]}]", "remove the trailing comma"),
    (r"//|/\*|#", "remove the comment"),
    ("['\u2018\u2019\u201c\u201d]", 'use straight double quotes (")'),
    (r"\\", "double each backslash, or use /"),
    (r"$", "it ends too soon: it is empty, or lacks a closing bracket"),
    (r"[<%$]|\{\{", "replace the placeholder with a value"),
)


def decode(data: bytes, source: str) -> str:
    """UTF-8 with or without a byte-order mark, or UTF-16 as Windows PowerShell writes it."""
    encoding = "utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8"
    if encoding == "utf-8" and data[:2].count(0) == 1:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        message = f"{source} is not valid text at byte {error.start}; save it as UTF-8"
        raise CniError(Code.DECODING_FAILURE, message) from error


def read(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return decode(file.readall(), path)


def parse_json(data: bytes, source: str) -> dict[str, Any]:
    text = decode(data, source)
    if _NO_BREAK_SPACE in text:  # Microsoft's own samples are indented with it.
        text = re.sub(_STRING_OR_NO_BREAK_SPACE, lambda match: match[1] or " ", text)
    try:
        document = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        problem = _explained(error) if isinstance(error, json.JSONDecodeError) else error
        raise CniError(Code.DECODING_FAILURE, f"{source} is not valid JSON: {problem}") from error
    if not isinstance(document, dict):
        raise CniError(Code.DECODING_FAILURE, f"{source} must be a JSON object")
    return document


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document = dict(pairs)
    for key, value in pairs if len(document) < len(pairs) else ():
        if value != document[key]:
            raise ValueError(f"{key!r:.100} is given twice in one object; keep one")
    return document


_DECODER = json.JSONDecoder(object_pairs_hook=_unambiguous)


def _explained(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    # Python 3.13 points at a trailing comma, and earlier ones at the bracket after it.
    if before.endswith(",") and after.startswith(("}", "]")):
        error = json.JSONDecodeError(error.msg, error.doc, len(before) - 1)
        after = error.doc[error.pos :]
    fix = next((f"; {fix}" for pattern, fix in _FIXES if re.match(pattern, after)), "")
    return f"line {error.lineno}, column {error.colno}{fix or f': {error.msg}'}"
