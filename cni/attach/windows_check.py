"""CHECK on Windows: how an endpoint differs from what ADD reported."""

from collections.abc import Iterator

from cni.result import Result


def changes(now: Result, previous: Result) -> Iterator[str]:
    """What the endpoint has now, and ADD did not report."""
    gateways = {ip.address.ip: ip.gateway for ip in previous.ips}
    for ip in now.ips:
        if gateways and ip.address.ip not in gateways:
            yield str(ip.address.ip)
        elif gateways.get(ip.address.ip) not in (None, ip.gateway):
            yield f"the gateway {ip.gateway}"
    (interface,) = now.interfaces
    for name, mac, *_ in previous.interfaces:
        if name == interface.name and mac and _digits(mac) != _digits(interface.mac):
            yield f"the MAC {interface.mac}"


def _digits(mac: str) -> str:
    return mac.lower().replace("-", "").replace(":", "")
