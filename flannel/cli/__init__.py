"""The flanneld and pyflannel commands."""

import io
import sys


def use_utf8() -> None:
    """On Windows a pipe would get the ANSI code page, which lacks most languages."""
    for stream in (sys.stdout, sys.stderr):
        if sys.platform == "win32" and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
