"""Replays a file from `pyflannel selftest --record` on the simulator, and lists the differences."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any
from uuid import UUID

from hns.testing.behaviour import USUAL, Behaviour
from hns.testing.documents import Document
from hns.testing.host import ADDRESS, Adapter
from hns.testing.service import WRITE, Outcome, Service

_GUID = re.compile(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_MAC = re.compile(r"(?i)([0-9a-f]{2}[:-]){5}[0-9a-f]{2}")


def differences(recording: Document, behaviour: Behaviour = USUAL) -> list[str]:
    """Each way in which the simulator answers the recorded requests differently, once."""
    if recording.get("format") != 1:
        raise ValueError("this is not a recording of format 1 from `pyflannel selftest --record`")
    replay = _Replay(recording, behaviour)
    return list(dict.fromkeys(replay.run(recording["calls"])))


class _Replay:
    """Sends each request with the simulator's own IDs and handles in place of the recorded ones."""

    def __init__(self, recording: Document, behaviour: Behaviour) -> None:
        self._hns = hns = Service()
        hns.behaviour, hns.queries_until_up = behaviour, 0
        hns.version = dict(zip(("Major", "Minor"), recording["hnsVersion"], strict=True))
        self._address = recording["address"]
        nic = re.sub(r"^vEthernet \((.*)\).*", r"\1", recording["adapter"])
        hns.host.adapters[2] = Adapter(nic, [ADDRESS])
        self._ids: dict[str, str] = {}
        self._handles: dict[int, int] = {}

    def run(self, calls: list[Document]) -> Iterator[str]:
        # HNS completes a new object in its own time. So the reads of an object, through either
        # API, do not count if a later read shows that it has changed by itself.
        reads: dict[str, list[str]] = {}
        last_replies: dict[tuple[str, str], object] = {}
        for call in calls:
            function, inputs = call["function"], call["inputs"]
            if self._is_about_another_object(call):
                if function.startswith("HcnOpen"):
                    self._handles.pop(call["output"], None)  # Windows uses a handle's number again.
                continue
            name = f"{function} {inputs[0]} {inputs[1]}" if function == "HNSCall" else function
            outcome = self._hns.call(function, *map(self._argument, inputs))
            found = [f"{_GUID.sub('<id>', name)}: {each}" for each in self._compare(call, outcome)]
            if WRITE.match(name):
                yield from chain(*reads.values(), found)
                reads.clear()
                last_replies.clear()
                continue
            reply = _member(call["output"], "Output") or call["output"]
            if subject := str(_member(reply, "ID") or "").lower():
                if last_replies.get((function, subject), reply) != reply:
                    reads[subject] = []
                last_replies[function, subject] = reply
            reads.setdefault(subject, []).extend(found)
        yield from chain(*reads.values())

    def _is_about_another_object(self, call: Document) -> bool:
        """The machine had objects of its own, which the simulator lacks."""
        if any(isinstance(each, int) and each not in self._handles for each in call["inputs"]):
            return True
        named = {found[0].lower() for found in _GUID.finditer(json.dumps(call["inputs"]))}
        return not _code(call["hresult"], call["output"], call["error"]) and bool(
            named - self._ids.keys() - {str(UUID(int=0))}
        )

    def _argument(self, value: Any) -> Any:
        if isinstance(value, int):
            return self._handles[value]
        text = self._translated(value if isinstance(value, str) else json.dumps(value))
        return UUID(text) if _GUID.fullmatch(text) else text

    def _translated(self, text: str) -> str:
        text = text.replace(f'"{self._address}"', f'"{ADDRESS}"') if self._address else text
        return _GUID.sub(lambda found: self._ids.get(found[0].lower(), found[0]), text)

    def _compare(self, call: Document, outcome: Outcome) -> Iterator[str]:
        real, ours = call["output"], json.loads(outcome.text or "null")
        real_code = _code(call["hresult"], real, call["error"])
        our_code = _code(outcome.hresult & 0xFFFFFFFF, ours, json.loads(outcome.error or "null"))
        if outcome.handle and not real_code:
            self._handles[real] = outcome.handle
        elif isinstance(real, int):
            self._handles.pop(real, None)
        if real_code != our_code:
            yield f"HNS gave 0x{real_code:08X}, and the simulator 0x{our_code:08X}"
        elif real_code and bool(call["hresult"]) != bool(outcome.hresult):
            yield f"the HRESULT was 0x{call['hresult']:08X}, and the simulator's differs"
        elif not real_code and outcome.text is not None:
            if call["function"] == "HNSCall":
                real, ours = (_member(each, "Output") for each in (real, ours))
            if (real_id := _member(real, "ID")) and (our_id := _member(ours, "ID")):
                self._ids.setdefault(real_id.lower(), our_id.lower())
            if isinstance(real, list):
                real = [e for e in real if str(_member(e, "ID") or e).lower() in self._ids]
            yield from _unlike(json.loads(self._translated(json.dumps(real))), ours, "reply")


def _unlike(real: Any, ours: Any, path: str) -> Iterator[str]:
    if isinstance(real, dict) and isinstance(ours, dict):
        for key in {name.lower(): name for name in (*real, *ours)}.values():
            yield from _unlike(_member(real, key), _member(ours, key), f"{path}.{key}")
    elif isinstance(real, list) and isinstance(ours, list):
        groups = [_grouped(each) for each in (real, ours)]
        for label in {**groups[0], **groups[1]}:
            held = [group.get(label, []) for group in groups]
            if len(held[0]) != len(held[1]):
                yield f"{path}[{label}]: HNS has {len(held[0])}, the simulator {len(held[1])}"
            else:
                for real_item, our_item in zip(*held, strict=True):
                    yield from _unlike(real_item, our_item, f"{path}[{label}]")
    elif bool(real) != bool(ours):  # HNS leaves zero values out, or does not.
        yield f"only {'HNS' if real else 'the simulator'} has {path}"
    elif real and _comparable(real) != _comparable(ours):
        yield f"{path}: HNS has {real!r}, the simulator {ours!r}"


def _grouped(items: list[Any]) -> dict[str, list[Any]]:
    """By type, and then in an order that does not depend on HNS's."""
    groups: dict[str, list[Any]] = {}
    for item in sorted(items, key=lambda each: str(_member(each, "ID") or each).lower()):
        groups.setdefault(str(_member(item, "Type") or ""), []).append(item)
    return groups


def _comparable(value: Any) -> str:
    """HNS chooses MACs at random."""
    return _MAC.sub("<mac>", str(value).lower())


def _code(hresult: int, output: Any, error: Any) -> int:
    record = output if _member(output, "Success") is False else error
    return int(_member(record, "ErrorCode") or hresult or (0x80004005 if record else 0))


def _member(document: Any, key: str) -> Any:
    items = document.items() if isinstance(document, dict) else ()
    return next((value for name, value in items if name.lower() == key.lower()), None)
