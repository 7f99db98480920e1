"""A conflist in a Windows manifest, whose start script fills in the ranges on each node."""

from typing import Any, NamedTuple

from cni.config import Field

# What a script fills in, each with a value that lets the rest of the config be checked.
_STAND_INS = {
    "exceptions": "198.18.0.0/15",
    "exceptionlist": "198.18.0.0/15",
    "destinationprefix": "198.18.0.0/15",
    "provideraddress": "198.18.0.1",
    "pa": "198.18.0.1",
    "nameservers": "198.18.0.1",
}
_PLACEHOLDERS = ("<", "{{", "$", "%", "__")
# The findings that would only be about the stand-ins.
UNKNOWABLE = (
    "nat-cluster-range",
    "nat-service-range",
    "nat-lan",
    "service-route",
    "provider-address",
    "dns-range",
)


class Template(NamedTuple):
    filled: Field
    blanks: list[str]  # Their keys. A config with none is no template.


def fill(document: Field, *, is_scripted: bool) -> Template:
    """An empty list is a blank only beside another blank, or if a script edits the file."""
    blanks: list[str] = []
    empty_lists: list[str] = []

    def filled(key: str, value: Any) -> Any:
        stand_in = _STAND_INS.get(key.lower())
        if isinstance(value, dict):
            return {name: filled(name, each) for name, each in value.items()}
        if stand_in and value == []:
            empty_lists.append(key)
            return [stand_in]
        if isinstance(value, list):
            return [filled(key, each) for each in value]
        if stand_in and isinstance(value, str) and (not value or value.startswith(_PLACEHOLDERS)):
            blanks.append(key)
            return stand_in
        return value

    whole = Field(filled("", document.value), document.path)
    if blanks or (is_scripted and empty_lists):
        return Template(whole, list(dict.fromkeys(empty_lists + blanks)))
    return Template(document, [])
