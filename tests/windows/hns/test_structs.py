"""Our ctypes structures, as Windows's Python lays them out, against mingw's headers."""

import json

from tests.support.hosts import run
from tests.support.wine import PYTHON

LAYOUTS = """
import ctypes, json
from hns import iphelper_structs
def layout(struct):
    fields = {name: getattr(struct, name) for name, _ in struct._fields_}
    return ctypes.sizeof(struct), {name: (f.offset, f.size) for name, f in fields.items()}
structs = {n: s for n, s in vars(iphelper_structs).items() if hasattr(s, "_fields_")}
print(json.dumps({name: (s.__doc__, *layout(s)) for name, s in structs.items()}))
"""
HEADERS = ("winsock2.h", "ws2tcpip.h", "iphlpapi.h", "stddef.h")


def assertions(doc, size, fields):
    name = next(word for word in doc.rstrip(".").replace(",", "").split() if word.isupper())
    if not doc.startswith("The head of"):
        yield f"sizeof({name}) == {size}"
    for field, (offset, length) in fields.items():
        member = f"Ipv6.{field}" if name == "SOCKADDR_INET" else field
        if not field.startswith("_"):
            yield f"offsetof({name}, {member}) == {offset}"
            yield f"sizeof((({name} *)0)->{member}) == {length}"


def test_sizes_and_offsets_are_the_sdks(windows):
    def compiles(conditions):
        lines = [f"#include <{header}>" for header in HEADERS]
        lines += [f'_Static_assert({each}, "{each}");' for each in conditions]
        command = [windows.compiler, "-fsyntax-only", "-x", "c", "-"]
        return run(command, input="\n".join(lines).encode(), check=False).stderr.decode()

    layouts = json.loads(windows.run(PYTHON, "-c", LAYOUTS).stdout)
    conditions = [each for layout in layouts.values() for each in assertions(*layout)]
    assert "sizeof(MIB_IPFORWARD_ROW2) == 104" in conditions
    assert compiles([*conditions, "offsetof(SOCKADDR_INET, Ipv4.sin_addr) == 4"]) == ""
    assert "assertion failed" in compiles(["sizeof(MIB_IPFORWARD_ROW2) == 100"])
