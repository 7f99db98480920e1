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
