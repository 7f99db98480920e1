"""MAC addresses, as people and HNS write them."""

import re

from cni.config import Field

_USUAL_MAC = re.compile("[0-9a-fA-F]{2}(?:[:-][0-9a-fA-F]{2}){5}")


def parse_mac(field: Field) -> bytes:
    text = field.text().strip()
    is_usual = _USUAL_MAC.fullmatch(text)
    mac = bytes.fromhex(text.replace(":", "").replace("-", "")) if is_usual else _odd_mac(text)
    if not any(mac) or mac[0] & 1:
        raise field.error(f"{text!r:.100} is not a unicast MAC address")
    return mac


def _odd_mac(text: str) -> bytes:
    import netaddr  # It reads every spelling, at ten times the cost.

    return bytes(netaddr.EUI(text).packed) if netaddr.valid_mac(text) else b""
