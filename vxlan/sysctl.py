"""Settings under /proc/sys/net, which belong to the thread's network namespace."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

_FORWARDING = {4: "ipv4/ip_forward", 6: "ipv6/conf/all/forwarding"}
_NEVER, _UNLESS_FORWARDING, _ALWAYS = "0", "1", "2"  # Values of accept_ra.


def is_forwarding(version: int) -> bool:
    return _read(_FORWARDING[version]) != "0"


def enable_forwarding(version: int) -> None:
    _ensure(_FORWARDING[version], "1")


def enable_ipv6(link_name: str) -> None:
    _ensure(f"ipv6/conf/{link_name}/disable_ipv6", "0")


def routes_localnet(link_name: str) -> bool:
    return _read(f"ipv4/conf/{link_name}/route_localnet") != "0"


def set_route_localnet(link_name: str, *, is_on: bool) -> None:
    """Whether packets to and from 127.0.0.0/8 may use this link."""
    _ensure(f"ipv4/conf/{link_name}/route_localnet", "1" if is_on else "0")


def keep_hearing_routers(link_names: Iterable[str]) -> None:
    """Keep these links accepting router advertisements.

    Call this before turning on IPv6 forwarding, which would drop the advertised routes.
    The default for new links stays as it is, since containers' bridges and veths would inherit it.
    """
    for name in link_names:
        with suppress(FileNotFoundError):  # The link has gone, or has no IPv6.
            accept_ra, forwarding = f"ipv6/conf/{name}/accept_ra", f"ipv6/conf/{name}/forwarding"
            if _read(accept_ra) == _UNLESS_FORWARDING and _read(forwarding) == "0":
                _ensure(accept_ra, _ALWAYS)


def may_hear_routers(link_name: str) -> bool:
    """Whether `ignore_router_advertisements` has anything to do."""
    setting = f"ipv6/conf/{link_name}/accept_ra"
    # Absent without IPv6, and read-only in an unprivileged container.
    return os.access(f"/proc/sys/net/{setting}", os.W_OK) and _read(setting) != _NEVER


def ignore_router_advertisements(link_name: str) -> None:
    """Keep pods from giving the node IPv6 routes."""
    if may_hear_routers(link_name):
        _write(f"ipv6/conf/{link_name}/accept_ra", _NEVER)


@contextmanager
def promoting_secondaries(link_name: str) -> Iterator[None]:
    setting = f"ipv4/conf/{link_name}/promote_secondaries"
    before = _read(setting)
    _ensure(setting, "1")
    try:
        yield
    finally:
        _ensure(setting, before)


def _ensure(setting: str, value: str) -> None:
    if _read(setting) != value:
        _write(setting, value)


def _read(setting: str) -> str:
    with open(f"/proc/sys/net/{setting}", "rb", buffering=0) as file:
        return file.read(16).strip().decode()


def _write(setting: str, value: str) -> None:
    with open(f"/proc/sys/net/{setting}", "wb", buffering=0) as file:
        file.write(value.encode())
