"""Answers the ADDs that wait at `cni.policy_gate`."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Annotated, Any

import msgspec

from cni import policy_gate
from cni.resident.channel import Connection
from flannel.clients import workers
from flannel.errors import TRANSIENT_ERRORS
from flannel.policy import addresses
from flannel.policy.controller import Controller
from flannel.policy.records import Record

if sys.platform == "win32":
    from cni.resident.listen_windows import Listener as _listen
else:
    from cni.resident.listen_linux import Listener

    _listen = partial(Listener, enters_namespaces=False)

log = logging.getLogger(__name__)

_MOST_CALLS = 250  # A further ADD is refused, and its runtime tries again.


class _Question(msgspec.Struct):
    record: Annotated[str, msgspec.Meta(pattern=r"^\w[\w.-]{0,99}\Z")]  # It names a file.
    pod: str
    uid: str
    addresses: list[str]


@contextmanager
def answering(
    subnet_file: str, controller: Controller, on_failure: Callable[[BaseException], None]
) -> Iterator[None]:
    listener, is_stopping = _listen(policy_gate.address(subnet_file)), threading.Event()
    calls: list[workers.Worker] = []

    def accept() -> None:
        while not is_stopping.is_set():
            try:
                for connection in listener.connections():
                    calls[:] = [call for call in calls if call.is_alive()]
                    if len(calls) >= _MOST_CALLS:
                        connection.close()
                        continue
                    calls.append(workers.Worker("ADD", partial(_serve, connection, controller)))
                    calls[-1].start()
            except (OSError, RuntimeError) as error:  # Out of descriptors or threads, for now.
                if not is_stopping.wait(0.1):
                    log.warning("cannot take an ADD's call: %s", error)

    acceptor = workers.Worker("admissions", accept, on_failure=on_failure)
    acceptor.start()
    try:
        yield
    finally:
        is_stopping.set()
        listener.stop()
        acceptor.join()
        listener.close()
        workers.end(calls)


def _serve(connection: Connection, controller: Controller) -> None:
    with closing(connection), suppress(OSError):  # The plugin has gone, and so has its ADD.
        connection.settimeout(policy_gate.PATIENCE_SECONDS)
        if (descriptor := connection.admit()) is not None:
            os.close(descriptor)
        answer = _answer(policy_gate.receive(connection.recv), controller)
        connection.sendall(policy_gate.encode(answer))


def _answer(line: bytes, controller: Controller) -> dict[str, Any]:
    try:
        question = msgspec.json.decode(line, type=_Question)
        record = Record(question.pod, question.uid, tuple(map(addresses.parse, question.addresses)))
    except (msgspec.DecodeError, ValueError) as error:
        return {"error": f"the plugin's request is malformed: {error}"}
    try:
        is_isolated = controller.admit(question.record, record)
    except TRANSIENT_ERRORS as error:
        log.warning("%s must wait for NetworkPolicy: %s", record.pod or question.record, error)
        return {"error": str(error)}
    return {"isIsolated": is_isolated}
