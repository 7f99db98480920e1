"""Settings under /proc/sys/net, which belong to the thread's network namespace."""

import os


def enable_forwarding(version: int) -> None:
    _ensure("ipv4/ip_forward" if version == 4 else "ipv6/conf/all/forwarding", "1")


def enable_ipv6(link_name: str) -> None:
    _ensure(f"ipv6/conf/{link_name}/disable_ipv6", "0")


def ignore_router_advertisements(link_name: str) -> None:
    """Keep pods from giving the node IPv6 routes."""
    setting = f"ipv6/conf/{link_name}/accept_ra"
    # Absent without IPv6, and read-only in an unprivileged container.
    if os.access(f"/proc/sys/net/{setting}", os.W_OK):
        _ensure(setting, "0")


def _ensure(setting: str, value: str) -> None:
    path = f"/proc/sys/net/{setting}"
    with open(path, "rb", buffering=0) as setting_now:
        if setting_now.read(16).strip() == value.encode():
            return
    with open(path, "w") as file:
        file.write(value)
