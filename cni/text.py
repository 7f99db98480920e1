"""Text and JSON as people's editors save them. Every file that we read comes through here."""

import codecs
import json
import re
from typing import Any

from cni.errors import CniError, Code

_NO_BREAK_SPACE = "\u00a0"
_STRING_OR_NO_BREAK_SPACE = r'("(?:[^"\\]|\\.)*")|\u00a0'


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
    with open(path, "rb") as file:
        return decode(file.read(), path)


def parse_json(data: bytes, source: str) -> dict[str, Any]:
    text = decode(data, source)
    if _NO_BREAK_SPACE in text:  # Microsoft's own samples are indented with it.
        text = re.sub(_STRING_OR_NO_BREAK_SPACE, lambda match: match[1] or " ", text)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CniError(Code.DECODING_FAILURE, f"{source} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise CniError(Code.DECODING_FAILURE, f"{source} must be a JSON object")
    return document
