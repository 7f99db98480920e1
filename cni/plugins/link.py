"""The config keys that describe a pod's link, which several plugins share."""

import re
from functools import lru_cache

from cni.config import Field
from cni.endpoint import LinuxLink
from cni.request import is_interface_name

_HEX_BYTES = "[0-9a-fA-F]{2}([:-][0-9a-fA-F]{2})*"


@lru_cache(maxsize=4)
def read_link(config: Field) -> LinuxLink:
    bridge = config["bridge"].text(LinuxLink().bridge)
    if not is_interface_name(bridge):
        raise config["bridge"].error(f"{bridge!r:.100} cannot be an interface's name")
    mtu = config["mtu"].number(0, 65535)
    return LinuxLink(bridge, mtu, force_address=config["forceAddress"].flag())


def read_mac(field: Field, example: str) -> bytes:
    """A unicast MAC, or the start of one, with as many bytes as the example. Empty if unset."""
    text = field.text()
    if text and not (len(text) == len(example) and re.fullmatch(_HEX_BYTES, text)):
        raise field.error(f"{text!r:.100} must be hex bytes, as in {example}")
    mac = bytes.fromhex(text.replace(":", "").replace("-", ""))
    if mac and mac[0] & 1:
        raise field.error(f"{text!r} is multicast; the first byte must be even, as in {example}")
    return mac
