"""The flanneld and pyflannel commands."""

import io
import signal
import sys


def use_utf8() -> None:
    """A pipe would get the C locale, or Windows's ANSI code page, which lack most languages."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def end_on_signals() -> None:
    """Have them raise KeyboardInterrupt, as Ctrl-C does."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform == "win32":  # What a HostProcess container is stopped with.
        signal.signal(signal.SIGBREAK, signal.default_int_handler)
