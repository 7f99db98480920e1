"""Turning enforcement on and off. A node that leaves it off imports no more than this."""

import logging
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING

import hns
from cni import files, policy_gate
from flannel.clients import workers
from flannel.errors import TRANSIENT_ERRORS, SetupError

if TYPE_CHECKING:
    from flannel.clients.kubernetes import KubernetesClient
    from flannel.policy.interface import Enforcer

log = logging.getLogger(__name__)

FLANNELD, SERVE = "flanneld", "pyflannel serve"

_LOCK_SECONDS = 1  # `is_running` takes the lock for an instant.


@contextmanager
def enforcing(
    program: str,
    api: "KubernetesClient",
    node: str,
    subnet_file: str,
    on_failure: Callable[[BaseException], None],
    on_problem: Callable[[str], None] = lambda problem: None,
    client: hns.Client | None = None,
) -> Iterator[None]:
    """Enforce in the background. The rules stay afterwards, and ADD waits for our return.

    `on_failure` gets the error that has ended a thread. Nothing is enforced anew after that.
    """
    from flannel.policy.admissions import answering
    from flannel.policy.controller import STARTING, Controller

    with ExitStack() as stack:
        try:
            enforcer = stack.enter_context(closing(_enforcer(subnet_file, client)))
            enforcer.check()
            files.make_directories(policy_gate.directory(subnet_file))
            _lock(stack, subnet_file)
            for path in policy_gate.markers(subnet_file):
                files.make_directories(os.path.dirname(path))
                files.replace(path, program.encode(), 0o644, durable=True)
            controller = Controller(api, node, subnet_file, enforcer, on_problem, on_failure)
            stack.enter_context(answering(subnet_file, controller, on_failure))
        except SetupError:
            raise
        except TRANSIENT_ERRORS as error:
            raise SetupError(f"cannot enforce NetworkPolicy: {error}") from error
        on_problem(STARTING)
        controller.start()
        stack.callback(controller.stop)
        yield


def is_running(subnet_file: str) -> bool:
    return files.is_locked(_lock_path(subnet_file))


def turn_off_if_left_by(program: str, subnet_file: str, client: hns.Client | None = None) -> None:
    """The other program's marker stays: that program may be about to start."""
    if policy_gate.is_on(subnet_file) and policy_gate.enforcing_program(subnet_file) == program:
        turn_off(subnet_file, client)
        log.info("NetworkPolicy is off, and its rules are removed")


def turn_off(subnet_file: str, client: hns.Client | None = None) -> None:
    """Remove the rules, and then the markers, so that an attempt that fails is repeated."""
    with ExitStack() as stack:
        _lock(stack, subnet_file)
        with closing(_enforcer(subnet_file, client)) as enforcer:
            enforcer.remove()
        for path in policy_gate.markers(subnet_file):
            files.remove(path)
        shutil.rmtree(policy_gate.directory(subnet_file), ignore_errors=True)
    files.remove(_lock_path(subnet_file))


def _enforcer(subnet_file: str, client: hns.Client | None) -> "Enforcer":
    if client or sys.platform == "win32":
        from flannel.policy.windows import WindowsEnforcer

        return WindowsEnforcer(client or hns.Client(), subnet_file)
    from flannel.policy.linux import LinuxEnforcer

    return LinuxEnforcer()


def _lock(stack: ExitStack, subnet_file: str) -> None:
    path = _lock_path(subnet_file)
    files.make_directories(os.path.dirname(path))
    for _ in workers.slices(_LOCK_SECONDS):
        with suppress(BlockingIOError):
            stack.enter_context(files.locked(path, wait=False))
            return
        workers.sleep(0.05)
    raise SetupError(f"another process enforces NetworkPolicy on this node: it holds {path}")


def _lock_path(subnet_file: str) -> str:
    return f"{policy_gate.directory(subnet_file)}.lock"
