"""The flanneld and pyflannel commands."""

import io
import sys


def use_utf8() -> None:
    """A pipe would get the C locale, or Windows's ANSI code page, which lack most languages."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
