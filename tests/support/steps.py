"""Kill a forked process, or fail its call, at the nth time that it turns to the OS.

Steps are found by watching the interpreter's calls into C, and the simulator's door, so the product
has no hooks and a new step needs no listing.
"""

import encodings.utf_16_le  # noqa: F401  # Or every child would import it, for HNS.
import errno
import gc
import multiprocessing
import os
import re
import signal
import sys
import threading
import traceback
from enum import Enum
from functools import cache
from typing import Any, NamedTuple

from hns.testing.documents import RPC_UNAVAILABLE, Refusal
from hns.testing.service import WRITE

_OS_MODULES = {"posix", "fcntl", "io", "_io", "_socket", "_posixsubprocess"}
# These ask nothing of the OS, or only give back what a dead process gives back too. A failed
# setsockopt is the same to its caller as a socket that could not be opened.
_NO_STEP = re.compile(
    "_.*|close|detach|fileno|fspath|get[a-z]*|inet_.*|settimeout|setsockopt|strerror|CMSG.*"
)
_OUR_CODE = re.compile(r"(cni|flannel|hns|vxlan|os|genericpath)\b")
_LIBRARY_STEPS = {"fork_exec", "send", "sendto", "sendmsg"}  # The rest is their own plumbing.
# To die just before one of these is the same as to die before the next step.
_READ = re.compile(r"([fl]?stat|read|access|listdir|recv|Hc.(Enum|Query|Open)|\w+ GET)")
_PATIENCE_SECONDS = 60


class Fault(Enum):
    KILLED = "killed"
    FAILS = "fails"


class Ending(NamedTuple):
    step: str | None  # None if the work ended before that step.
    value: Any  # None if it was killed.


class Process:
    """Runs `work(process)`. What it does to the simulator shows here once it has ended."""

    def __init__(self, work, sim=None, fault=None, number=0):
        self._sim, self._fault, self._steps_left, self._step = sim, fault, number, None
        self.pipe, theirs = multiprocessing.Pipe()
        self._pid = os.fork()
        if not self._pid:
            self.pipe = theirs
            self._live(work)
        theirs.close()

    def hear(self):
        if not self.pipe.poll(_PATIENCE_SECONDS):
            os.kill(self._pid, signal.SIGKILL)
        return self.pipe.recv()

    def end(self):
        try:
            step, value, error, state = self.hear()
        finally:
            os.waitpid(self._pid, 0)
            self.pipe.close()
        assert not error, f"at {step}: {error}"
        if state:
            self._sim.resume(state)
        return Ending(step, value)

    # The rest runs in the child.

    def watch_this_thread(self):
        sys.setprofile(self._on_event if self._fault else None)

    def watch_threads(self, name):
        def begin(*_):
            sys.setprofile(None)
            if threading.current_thread().name == name:
                self.watch_this_thread()

        threading.setprofile(begin)

    def step(self, name, error=None):
        if self._fault is Fault.KILLED and _READ.match(name):
            return
        self._steps_left -= 1
        if self._steps_left or not self._fault:
            return
        self._step = name
        if self._fault is Fault.FAILS:
            raise error or OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))  # Any call can.
        if self._sim:
            self._sim.forget_caller()
        self._report(None)
        os.kill(os.getpid(), signal.SIGKILL)

    def _live(self, work):
        try:
            gc.disable()  # It would copy every page.
            if self._sim:
                self._watch_simulator()
            value = work(self)
            sys.setprofile(None)
            self._report(value)
        except BaseException:
            sys.setprofile(None)
            self._report(None, traceback.format_exc())
        finally:
            os._exit(0)

    def _report(self, value, error=None):
        state = self._sim.state() if self._sim and self._sim.calls else None
        self.pipe.send((self._step, value, error, state))

    def _on_event(self, frame, event, function):
        if event == "c_call":
            name, caller = function.__name__, frame.f_globals.get("__name__", "")
            if _is_step(name, function.__module__, type(function.__self__), caller):
                self.step(f"{name} in {caller}.{frame.f_code.co_name}")

    def _watch_simulator(self):
        def before(name):
            self.step(name, Refusal(RPC_UNAVAILABLE))

        def after(name):  # The write is done, and its caller never hears so.
            if WRITE.match(name):
                before(f"the reply to {name}")

        self._sim.calls.clear()
        self._sim.on_request, self._sim.on_reply = before, after


@cache
def _is_step(name, module, owner, caller):
    if _OS_MODULES.isdisjoint([module, *(each.__module__ for each in owner.__mro__)]):
        return False
    return name in _LIBRARY_STEPS or (_OUR_CODE.match(caller) and not _NO_STEP.fullmatch(name))


def at_every_step(attempt, record_property):
    """`attempt(number)` returns the step that it disturbed, and None once there is none left."""
    steps = []
    try:
        while step := attempt(len(steps) + 1):
            steps.append(step)
    except AssertionError as error:
        error.add_note(f"at step {len(steps) + 1}, which follows {steps[-3:]}")
        raise
    record_property("steps", len(steps))
    return steps
