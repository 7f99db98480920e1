"""The plugins that a cluster's cni-conf.json chains after flannel, as Go's manifest has them."""

import os
from collections.abc import Collection, Iterable
from typing import Any

from cni import text
from cni.config import Field
from flannel.inputs.reading import reading
from flannel.tools.config.discover import Fact
from flannel.tools.config.rehearsal import chain

NAME = "cni-conf.json"


def find(facts: Iterable[Fact], net_conf_path: str | None) -> Fact | None:
    """In the mounted ConfigMap that has the given net-conf.json, or else in the cluster."""
    if net_conf_path and os.path.isfile(path := os.path.join(os.path.dirname(net_conf_path), NAME)):
        with reading(path):
            return Fact("cni_conf", text.read(path), path)
    return next((fact for fact in facts if fact.setting == "cni_conf"), None)


def with_host_ports(
    flannel: dict[str, Any], before: list[dict[str, Any]], later: list[dict[str, Any]]
) -> dict[str, Any]:
    """flannel's entry, which takes over host ports when portmap leaves the chain, and the reverse.

    `before` is the chain as it was, and `later` is what now follows flannel.
    """
    had, has = (any(e.get("type") == "portmap" for e in each) for each in (before, later))
    if had == has:
        return flannel
    capabilities = Field(flannel)["capabilities"].replaced({"portMappings": had or None})
    return Field(flannel).replaced({"capabilities": capabilities or None})


def with_portmap(conflist: Field) -> dict[str, Any] | None:
    """The conflist for a bridge that maps no ports. None if it leaves none to the bridge."""
    first, *later = chain(conflist)
    is_bridge = first["delegate"]["type"].text("bridge") == "bridge"
    has_portmap = any(each["type"].text() == "portmap" for each in later)
    if has_portmap or not (is_bridge and first["capabilities"]["portMappings"].flag()):
        return None
    own = [each.mapping() for each in later]
    chained = [{"type": "portmap", "capabilities": {"portMappings": True}}, *own]
    return conflist.replaced(
        {"plugins": [with_host_ports(first.mapping(), own, chained), *chained]}
    )


def merged(
    own: list[dict[str, Any]], shared: Fact, taken_earlier: Collection[str]
) -> tuple[list[dict[str, Any]], list[str]]:
    """The plugins after flannel, and the types of those that follow the cluster from now on.

    A plugin that the node has for itself stays as it is.
    """
    with reading(shared.source):
        _, *later = chain(Field(text.parse_json(shared.value.encode(), shared.source)))
        wanted = [(each["type"].required().text(), each.mapping()) for each in later]
    entries = [entry for _, entry in wanted]
    local = [e for e in own if e.get("type") not in taken_earlier and e not in entries]
    taken = [each for each in wanted if all(each[0] != entry.get("type") for entry in local)]
    plugins = [*(entry for _, entry in taken), *local]
    places = {entry.get("type"): at for at, entry in reversed(list(enumerate(own)))}
    plugins.sort(key=lambda entry: places.get(entry.get("type"), len(own)))
    return plugins, [name for name, _ in taken]
