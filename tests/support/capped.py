"""Python in a process whose memory and work are capped, so that a missing limit fails a test."""

import sys

from tests.support.hosts import run
from tests.support.tools import ROOT, program

MEMORY = 400 << 20
CPU_SECONDS = 60  # No test needs a tenth of it, and each quadratic path would need many times it.


def capped(command):
    return [program("prlimit"), f"--as={MEMORY}", f"--cpu={CPU_SECONDS}", "--core=0", *command]


def python(script, *arguments, **options):
    """Its output."""
    command = capped([sys.executable, "-c", script, *arguments])
    return run(command, cwd=ROOT, env={"MALLOC_ARENA_MAX": "1"}, **options).stdout.decode()
