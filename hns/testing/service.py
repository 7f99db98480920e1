"""The service behind the DLLs' exports: its calls, handles, strings and injected faults."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple
from uuid import UUID

from hns.testing import rules, v1
from hns.testing.documents import BAD_JSON, E_FAIL, NO_CONTAINER, Document, Refusal
from hns.testing.objects import KINDS, Objects
from hns.testing.rules import Violation, parse, require, validate

EXPORT = re.compile(f"Hcn(Enumerate|Create|Open|Modify|Query|Delete|Close)({'|'.join(KINDS)})")
WRITE = re.compile("Hc[ns](Create|Modify|Delete)|HNSCall (POST|DELETE)")


class Outcome(NamedTuple):
    hresult: int = 0
    handle: int = 0
    text: str | None = None
    error: str | None = None


@dataclass
class _Hook:
    pattern: re.Pattern[str]
    action: Callable[[], object]
    skip: int
    times: int


class Service(Objects):
    """Answers each export by name, and keeps count of what the caller must close and free."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[str] = []
        self.handles: dict[int, tuple[str, Any]] = {}
        self.unfreed_strings = 0
        self.violations: list[str] = []
        # Either may raise a Refusal.
        self.on_request: Callable[[str], object] = lambda name: None
        self.on_reply: Callable[[str], object] = lambda name: None
        self._hooks: list[_Hook] = []

    def before(
        self, function: str, action: Callable[[], object], *, skip: int = 0, times: int = 1
    ) -> None:
        """Run `action` before calls whose name matches, after letting `skip` of them by."""
        self._hooks.append(_Hook(re.compile(function), action, skip, times))

    def fail(self, function: str, code: int = E_FAIL, *, skip: int = 0, times: int = 1) -> None:
        def refuse() -> None:
            raise Refusal(code)

        self.before(function, refuse, skip=skip, times=times)

    def call(self, function: str, *args: Any) -> Outcome:
        name = f"{function} {args[0]} {args[1]}" if function == "HNSCall" else function
        with self.lock:
            self.calls.append(name)
            outcome = Outcome()
            try:
                if "Close" not in function:
                    self._run_hooks(name)
                outcome = self._dispatch(function, args)
                if WRITE.match(name):
                    self.follow()
                self.on_reply(name)
            except Violation as violation:
                self.violations.append(f"{function}: {violation}")
                outcome = self._refused(function, BAD_JSON, str(violation))
            except (LookupError, ValueError, TypeError, AttributeError) as error:
                # ctypes would drop an exception in a callback, and the call would seem to succeed.
                self.violations.append(f"{function}: {error!r}")
                outcome = self._refused(function, BAD_JSON, f"the request is incomplete: {error!r}")
            except Refusal as refusal:
                self.handles.pop(outcome.handle, None)
                outcome = self._refused(function, refusal.code, refusal.text)
            self.unfreed_strings += (outcome.text is not None) + (outcome.error is not None)
            return outcome

    def ip_helper(self, function: str, argument: Any) -> int:
        """One of IP Helper's writes. Returns a Windows error code."""
        host = self.host
        with self.lock:
            host.writes.append(function)
            try:
                self._run_hooks(function)
            except Refusal as refusal:
                return refusal.code & 0xFFFF
            if function.startswith("Create"):
                return host.add_route(argument)
            if function.startswith("Delete"):
                return host.delete_route(argument)
            ifindex, forwards, mtu = argument
            if forwards and not host.forwards(ifindex):
                return host.set_forwarding(ifindex)
            return host.set_mtu(ifindex, mtu)

    def string_freed(self) -> None:
        with self.lock:
            self.unfreed_strings -= 1

    def _refused(self, function: str, code: int, text: str) -> Outcome:
        record = _dumps({"Success": False, "Error": text, "ErrorCode": code})
        if function != "HNSCall":
            return Outcome(code - 2**32, error=record)
        return Outcome(code - 2**32 if self.behaviour.v1_fails_by_hresult else 0, text=record)

    def _dispatch(self, function: str, args: tuple[Any, ...]) -> Outcome:
        if function == "HNSCall":
            return Outcome(text=_dumps({"Success": True, "Output": v1.call(self, *args)}))
        if function.startswith("Hcs"):
            return self._compute(function, *args)
        if not (export := EXPORT.match(function)):
            raise Violation("it is not simulated")
        verb, kind = export.groups()
        return getattr(self, f"_{verb.lower()}")(kind, *args) or Outcome()

    def _compute(self, function: str, target: Any, request: str = "") -> Outcome:
        if function == "HcsOpenComputeSystem":
            if target not in self.containers:
                raise Refusal(NO_CONTAINER)
            return self._handle("System", target)
        if function == "HcsCloseComputeSystem":
            self._close("System", target)
        else:
            require(self.handles.get(target, (None,))[0] == "System", f"{target} is no open System")
            v1.modify_container(self, self.handles[target][1], request)
        return Outcome()

    def _run_hooks(self, function: str) -> None:
        self.on_request(function)
        for hook in self._hooks:
            if not hook.pattern.match(function):
                continue
            if hook.skip:
                hook.skip -= 1
            elif hook.times:
                hook.times -= 1
                hook.action()

    def _enumerate(self, kind: str, query: str) -> Outcome:
        wanted = json.loads(parse(query, rules.QUERY).get("Filter", "{}"))
        validate(wanted, {"Name": str, "ID": rules.guid}, "Filter")
        matches = [
            found["ID"]
            for found in self.objects[kind].values()
            if all(found.get(key, "").lower() == value.lower() for key, value in wanted.items())
        ]
        return Outcome(text=_dumps(matches))

    def _create(self, kind: str, *args: Any) -> Outcome:
        *parent, object_id, settings = args
        require(object_id.int == 0, "HNS picks the ID")
        for key in json.loads(settings).keys() - rules.OBJECTS[kind].keys():
            raise Refusal(BAD_JSON, "Invalid JSON document string. {{" + key + ",UnknownField}}")
        document = parse(settings, rules.OBJECTS[kind])
        created = self.create(kind, document, *(self._held("Network", each) for each in parent))
        return self._open(kind, UUID(created["ID"]))

    def _open(self, kind: str, object_id: UUID) -> Outcome:
        self.existing(kind, object_id)
        return self._handle(kind, object_id)

    def _query(self, kind: str, handle: int, query: str) -> Outcome:
        parse(query, rules.QUERY)
        return Outcome(text=_dumps(self.read(self._held(kind, handle))))

    def _modify(self, kind: str, handle: int, request: str) -> None:
        self.modify(kind, self._held(kind, handle), parse(request, rules.MODIFY[kind]))

    def _delete(self, kind: str, object_id: UUID) -> None:
        self.delete(kind, object_id)

    def _close(self, kind: str, handle: int) -> None:
        require(self.handles.pop(handle, (None,))[0] == kind, f"{handle} is no open {kind}")

    def _handle(self, kind: str, key: UUID | str) -> Outcome:
        handle = 0x7F00_0000_0000 + self._next_number()  # Wider than 32 bits, like a real pointer.
        self.handles[handle] = (kind, key)
        return Outcome(handle=handle)

    def _held(self, kind: str, handle: int) -> Document:
        require(self.handles.get(handle, (None,))[0] == kind, f"{handle} is no open {kind}")
        return self.existing(*self.handles[handle])


def _dumps(document: object) -> str:
    return json.dumps(document, ensure_ascii=False)
