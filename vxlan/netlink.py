"""A netlink socket that sends in batches.

pyroute2 takes longer to import than a pod takes to attach, and it writes one message at a time.
So the plugins and flanneld use this instead; docs/performance.md has figures.
"""

import _socket  # `socket` takes as long to import as a pod takes to attach.
import errno
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple, Self

ROUTE = 0
NETFILTER = 12

REPLACE = 0x100
EXCLUSIVE = 0x200
CREATE = 0x400
NESTED = 0x8000

_AF_NETLINK = 16
_SOL_NETLINK, _NO_ENOBUFS, _CAP_ACK, _EXT_ACK, _STRICT = 270, 5, 10, 11, 12
_REQUEST, _ACK, _DUMP_INTERRUPTED, _DUMP, _ACK_TLVS = 0x1, 0x4, 0x10, 0x300, 0x200
_ERROR, _DONE = 2, 3
_NLMSGERR_ATTR_MSG = 1
_LAST_ERRNO = 4095
_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
_ERROR_CODE = struct.Struct("=i")
_BATCH = 128  # Even if every message fails, the replies fit the default receive buffer.
_DUMP_ATTEMPTS = 20
_DONT_WAIT = 0x40
_SO_SNDBUFFORCE, _ROOM = 32, 64 << 10  # Any socket can send that much at once.


class Message(NamedTuple):
    kind: int
    flags: int
    body: bytes
    purpose: str  # Completes "cannot ...".
    harmless: tuple[int, ...] = ()  # Errors which mean that the work is already done.
    subject: object = ""  # Follows the purpose. Few messages fail, so it is spelled out only then.


class Refusal(OSError):
    def __init__(self, code: int, request: Message, reason: str) -> None:
        purpose = f"{request.purpose} {request.subject}".rstrip()
        super().__init__(code, f"cannot {purpose}: {reason}")
        self.request = request


def attribute(kind: int, payload: bytes) -> bytes:
    return _ATTRIBUTE.pack(4 + len(payload), kind) + payload + bytes(-len(payload) % 4)


def u32_attribute(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("=I", value))


def be32_attribute(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack("!I", value))


def text_attribute(kind: int, value: str) -> bytes:
    return attribute(kind, os.fsencode(value) + b"\0")


def attributes(data: bytes, offset: int = 0) -> dict[int, bytes]:
    found, last, unpack = {}, len(data) - 4, _ATTRIBUTE.unpack_from
    while offset <= last:
        length, kind = unpack(data, offset)
        if length < 4:
            break
        found[kind & 0x3FFF] = data[offset + 4 : offset + length]
        offset += (length + 3) & ~3
    return found


def attribute_list(data: bytes) -> list[bytes]:
    """The payloads of a nested list, whose attributes all have one kind."""
    found, offset = [], 0
    while offset <= len(data) - 4 and (length := _ATTRIBUTE.unpack_from(data, offset)[0]) >= 4:
        found.append(data[offset + 4 : offset + length])
        offset += (length + 3) & ~3
    return found


def as_u32(payload: bytes | None) -> int:
    return int.from_bytes((payload or b"")[:4], sys.byteorder)


def as_text(payload: bytes | None) -> str:
    return os.fsdecode((payload or b"").rstrip(b"\0"))


class Socket:
    """Talks to the network namespace that the thread was in when the socket was opened."""

    def __init__(self, protocol: int = ROUTE, *, groups: int = 0) -> None:
        self._socket = _socket.socket(_AF_NETLINK, _socket.SOCK_RAW, protocol)
        self._sequence = 0
        if groups:
            self._socket.bind((0, groups))
        for option in (_CAP_ACK, _EXT_ACK):
            self._set(option, 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def strict(self) -> AbstractContextManager[None]:
        """Have the kernel filter a dump as its request asks. Before 4.20 it cannot."""
        return self._with_option(_STRICT)

    def write(self, *messages: Message) -> None:
        """Send every message, then raise the first failure, if any."""
        if failures := self.write_all(messages):
            raise failures[0]

    def write_all(self, messages: Sequence[Message]) -> list[Refusal]:
        """Send every message in order, and return the failures. One does not stop the rest."""
        failures = []
        for start in range(0, len(messages), _BATCH):
            batch = messages[start : start + _BATCH]
            # The kernel always reports a failure, so only the last message asks for a receipt.
            for position, _, flags, body in self._exchange(batch, _ACK):
                if failure := _failure(batch[position], flags, body):
                    failures.append(failure)
                if position == len(batch) - 1:
                    break
        return failures

    def write_transaction(self, begin: Message, messages: Sequence[Message], end: Message) -> None:
        """Send an nfnetlink batch, which takes effect whole or not at all."""
        if (size := sum(len(each.body) + _HEADER.size for each in messages)) > _ROOM:
            self._make_room(size + _ROOM, begin)
        # Older kernels never acknowledge `end`.
        batch = [begin, *messages[:-1], messages[-1]._replace(flags=messages[-1].flags | _ACK), end]
        with self._with_option(_NO_ENOBUFS):  # Of many failures, the first always fits.
            for position, _, flags, body in self._exchange(batch, 0):
                if failure := _failure(batch[position], flags, body):
                    self._discard_replies()  # They would leave no room for the next request's.
                    raise failure
                if position == len(messages):
                    return

    def get(self, message: Message) -> bytes | None:
        """The one object asked for, or None after a harmless error."""
        _, kind, flags, body = next(self._exchange([message], 0))
        if kind != _ERROR:
            return body
        if failure := _failure(message, flags, body):
            raise failure
        return None

    def dump(self, message: Message) -> list[bytes]:
        """A consistent listing: one that a change interrupted is read again."""
        for _ in range(_DUMP_ATTEMPTS):
            rows, interrupted = [], 0
            for _, kind, flags, body in self._exchange([message], _DUMP):
                interrupted |= flags & _DUMP_INTERRUPTED
                if kind in (_ERROR, _DONE):
                    if failure := _failure(message, flags, body):
                        raise failure
                    break
                rows.append(body)
            if not interrupted:
                return rows
        raise OSError(errno.EAGAIN, f"cannot {message.purpose}: the list keeps changing")

    def stream(self, message: Message) -> Iterator[bytes]:
        """A listing of any length in constant memory. It may miss what changes meanwhile."""
        for _, kind, flags, body in self._exchange([message], _DUMP):
            if kind in (_ERROR, _DONE):
                if failure := _failure(message, flags, body):
                    raise failure
                return
            yield body

    def events(self, timeout: float) -> list[tuple[int, bytes]]:
        """The kinds and bodies in the next packet from our groups; none if the time runs out."""
        self._socket.settimeout(timeout)
        try:
            return [(kind, body) for _, kind, _, body in _messages(self._socket.recv(65536))]
        except TimeoutError:
            return []

    def _make_room(self, size: int, request: Message) -> None:
        try:
            self._socket.setsockopt(_socket.SOL_SOCKET, _SO_SNDBUFFORCE, size)
        except PermissionError:  # In a user namespace.
            self._socket.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, size)
        if self._socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF) < size:
            raise Refusal(errno.EMSGSIZE, request, f"it needs net.core.wmem_max={size} or more")

    def _discard_replies(self) -> None:
        with suppress(BlockingIOError):
            while True:
                self._socket.recv(1, _DONT_WAIT)

    @contextmanager
    def _with_option(self, option: int) -> Iterator[None]:
        self._set(option, 1)
        try:
            yield
        finally:
            self._set(option, 0)

    def _set(self, option: int, value: int) -> None:
        try:
            self._socket.setsockopt(_SOL_NETLINK, option, value)
        except OSError as error:
            if error.errno != errno.ENOPROTOOPT:  # Old kernels give no reasons, and filter nothing.
                raise

    def _exchange(
        self, batch: Sequence[Message], last_flags: int
    ) -> Iterator[tuple[int, int, int, bytes]]:
        """Send, then yield each reply with the position of the message that it answers."""
        first = self._sequence % 0x7FFFFFFF + 1
        self._sequence = last = first + len(batch) - 1
        packed = []
        for sequence, message in enumerate(batch, first):
            flags = _REQUEST | message.flags | (last_flags if sequence == last else 0)
            packed.append(_HEADER.pack(16 + len(message.body), message.kind, flags, sequence, 0))
            packed.append(message.body)
        self._socket.send(b"".join(packed))
        while True:
            for sequence, kind, flags, body in _messages(self._socket.recv(65536)):
                if first <= sequence <= last:
                    yield sequence - first, kind, flags, body


def _messages(data: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    offset = 0
    while offset < len(data):
        length = as_u32(data[offset : offset + 4])
        if not _HEADER.size <= length <= len(data) - offset:  # At zero, this loop would never end.
            raise OSError(errno.EBADMSG, "a netlink message is cut short")
        _, kind, flags, sequence, _ = _HEADER.unpack_from(data, offset)
        yield sequence, kind, flags, data[offset + 16 : offset + length]
        offset += (length + 3) & ~3


def _failure(message: Message, flags: int, body: bytes) -> Refusal | None:
    code = min(-_ERROR_CODE.unpack_from(body)[0], _LAST_ERRNO)
    if code == 0 or code in message.harmless:
        return None
    details = attributes(body, 4 + _HEADER.size) if flags & _ACK_TLVS else {}
    reason = as_text(details.get(_NLMSGERR_ATTR_MSG)) or os.strerror(code)
    return Refusal(code, message, reason)
