"""Takes what an earlier install's flags left on the node out of what would be kept from it."""

import json
from collections.abc import Iterable, Mapping

from cni import text
from cni.config import Field
from flannel.inputs.reading import comma_separated
from flannel.tools.config.discover import Fact
from flannel.tools.config.existing import Existing

# The earlier values that no longer hold, by flag: `vni` is install's, and `--iface` is flanneld's.
Forgotten = Mapping[str, str]

_ALSO = {"vni": "port", "dns": "kept_dns", "node-ip": "--iface"}


def facts(found: Iterable[Fact], forgotten: Forgotten) -> list[Fact]:
    settings = {name.replace("-", "_") for name in _names(forgotten)}
    kept = (fact for fact in found if fact.setting not in settings)
    return [_net_conf(fact, forgotten) if fact.setting == "net_conf" else fact for fact in kept]


def node(existing: Existing, forgotten: Forgotten) -> Existing:
    if not (daemon := existing.flanneld):
        return existing
    gone = _names(forgotten) - {"--kube-subnet-mgr"}  # The store that it has is a fact.
    flags = {name: values for name, values in daemon.flags.items() if f"--{name}" not in gone}
    return existing._replace(flanneld=daemon._replace(flags=flags))


def _names(forgotten: Forgotten) -> set[str]:
    return {*forgotten, *(_ALSO[name] for name in forgotten if name in _ALSO)}


def _net_conf(fact: Fact, forgotten: Forgotten) -> Fact:
    document = Field(text.parse_json(fact.value.encode(), fact.source))
    changes: dict[str, object] = {}
    if "mtu" in forgotten:
        changes["Backend"] = document["Backend"].replaced({"MTU": None})
    if written := forgotten.get("nat-exception"):
        gone = [each.prefix() for each in comma_separated(Field(written))]
        kept = [
            each.value for each in document["NATExceptions"].items() if each.prefix() not in gone
        ]
        changes["NATExceptions"] = kept or None
    return fact._replace(value=json.dumps(document.replaced(changes)))
