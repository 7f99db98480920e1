"""The syntax of Go's flag package."""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from contextlib import suppress

_TRUE, _FALSE = ("1", "t", "true"), ("0", "f", "false")


def split(
    argv: Sequence[str], names: Collection[str], switches: Collection[str]
) -> tuple[dict[str, list[str]], list[str]]:
    """Each flag's values, and the arguments left over from the first that is not a flag.

    Go stops in two more places, where what the writer meant is plain: at an empty argument,
    which is skipped here, and at the `false` of `--switch false`, which is the switch's value.
    """
    values: dict[str, list[str]] = defaultdict(list)
    rest = deque(argv)
    while rest and (rest[0] == "" or (rest[0].startswith("-") and rest[0] != "-")):
        argument = rest.popleft()
        if argument == "--":
            break
        if not argument:
            continue
        written, equals, value = argument.partition("=")
        name = written.removeprefix("-").removeprefix("-")
        if name not in names:
            raise ValueError(f"{written:.100} is not a flag; see --help")
        if equals:
            values[name].append(value)
        elif name in switches and not (rest and rest[0].lower() in _TRUE + _FALSE):
            values[name].append("true")
        elif rest:
            values[name].append(rest.popleft())  # Even if it starts with a dash.
        else:
            raise ValueError(f"{written} needs a value")
    return dict(values), list(rest)


def boolean(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise ValueError(f"{text!r} is not true or false")
    return text.lower() in _TRUE


def integer(text: str) -> int | None:
    """As Go writes them: 80, +80, 0x50, or 0120 in octal."""
    with suppress(ValueError):
        return int(text, 8 if re.fullmatch(r"[+-]?0[0-9_]+", text) else 0)
    return None
