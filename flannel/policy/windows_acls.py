"""What a pod's isolation comes to in HNS ACLs.

The lowest priority number wins, and an Allow never shares a number with a Block. HNS reads an empty
list as everything, so no peers means no rule.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any
from uuid import UUID

import hns
from cni.policy_gate import ACL_PREFIX
from flannel.errors import FlannelError
from flannel.policy import addresses
from flannel.policy.addresses import Ranges
from flannel.policy.compiler import merged_ports
from flannel.policy.model import LAST_PORT, Allow, Isolation, Ports
from hns.document import member

_LAST_PRIORITY = 65500  # The highest number that works.
_MOST_IN_A_RULE = 4000
_SERVER_PORTS = {"In": "LocalPorts", "Out": "RemotePorts"}
_MEANINGFUL = (
    *("Id", "Action", "Direction", "RuleType", "Priority", "Protocols"),
    *("LocalAddresses", "RemoteAddresses", "LocalPorts", "RemotePorts"),
)


def is_ours(policy: hns.Policy) -> bool:
    return _is_acl(policy) and str(member(policy.settings, "Id")).startswith(ACL_PREFIX)


def split(policies: Sequence[hns.Policy]) -> tuple[list[hns.Policy], list[hns.Policy]]:
    """Our ACLs, and an endpoint's other policies."""
    return list(filter(is_ours, policies)), [each for each in policies if not is_ours(each)]


def strip(client: hns.Client, endpoint_id: UUID) -> None:
    """Remove our ACLs. An Update may leave the policies of a type that it does not name."""
    endpoint = client.update_endpoint(endpoint_id, lambda held: split(held)[1] or held)
    # Singly, since HNS may apply a batch in part. The blocks go first, so that no traffic is lost.
    for acl in sorted(split(endpoint.policies)[0], key=lambda a: a.settings["Action"] != "Block"):
        client.modify_endpoint(endpoint_id, "Remove", [acl])


def meaning(acls: Iterable[hns.Policy]) -> list[tuple[str, ...]]:
    """For comparing: HNS adds empty fields to its replies, and may leave out a default."""
    return sorted(tuple(_field(acl, key) for key in _MEANINGFUL) for acl in acls)


def make(
    isolation: Isolation,
    groups: Mapping[str, frozenset[int]],
    own: Collection[int],
    node: Collection[int],
    others: Sequence[hns.Policy],
) -> list[hns.Policy]:
    """The ACLs for the pod at the addresses `own`, whose endpoint has the policies `others`."""
    acls = []
    for way, allows, exempt in (
        ("In", isolation.ingress, [*own, *node]),
        ("Out", isolation.egress, own),
    ):
        theirs = [p for p in others if _is_acl(p) and _field(p, "Direction") == way.lower()]
        on_switch = [each for each in theirs if _field(each, "RuleType") == "switch"]
        if len(on_switch) == len(theirs):  # A pod's packets also pass the host's firewall.
            acls.append(_acl("host", "Allow", way, {"RuleType": "Host"}))
        if allows is None:
            if not on_switch:  # Otherwise those ACLs decide, as they do without us.
                acls.append(_acl("last", "Allow", way, {"Priority": _LAST_PRIORITY}))
            continue
        last = _last_priority(on_switch)
        everything = [Allow(addresses.merged((each, each) for each in exempt), ()), *allows]
        for index, match in enumerate(_matches(everything, groups, _SERVER_PORTS[way])):
            acls.append(_acl(str(index), "Allow", way, {"Priority": last - 1, **match}))
        acls.append(_acl("last", "Block", way, {"Priority": last}))
    return acls


def _last_priority(theirs: Sequence[hns.Policy]) -> int:
    """Ours come after others' Blocks, and before the first Allow, which would open the pod."""
    taken = {int(_field(each, "Priority") or 0) for each in theirs}
    allows = (p for p in theirs if _field(p, "Action") != "block")
    last = min([_LAST_PRIORITY + 1, *(int(_field(p, "Priority") or 0) for p in allows)]) - 1
    while last - 1 in taken:  # Our Allows need a number of their own.
        last -= 1
    if last < 2:
        raise FlannelError("its CNI config has an Allow ACL that no ACL of ours can come before")
    return last


def _matches(
    allows: Iterable[Allow], groups: Mapping[str, frozenset[int]], ports_key: str
) -> Iterator[dict[str, str]]:
    """One rule for each protocol and list of ports, in an order that depends on nothing else."""
    peers: dict[tuple[Ports, ...], list[tuple[int, int]]] = {}
    for allow in allows:
        spans = (
            [(a, a) for a in groups[allow.peers]] if isinstance(allow.peers, str) else allow.peers
        )
        protocols = {each.protocol for each in allow.ports}
        each_protocols = [
            merged_ports([p for p in allow.ports if p.protocol == n]) for n in protocols
        ]
        for ports in each_protocols or [()]:
            peers.setdefault(ports, []).extend(spans)
    for ports in sorted(peers):
        for remote in _remote(addresses.merged(peers[ports])):
            for service in _service(ports, ports_key):
                yield service | remote


def _remote(ranges: Ranges) -> Iterator[dict[str, str]]:
    if ranges == addresses.EVERYWHERE:
        yield {}
        return
    for version in (4, 6):  # The switch keeps the families apart.
        own = tuple(each for each in ranges if addresses.version(each[0]) == version)
        for listed in _joined(list(addresses.as_cidrs(own))):
            yield {"RemoteAddresses": listed}


def _service(ports: tuple[Ports, ...], key: str) -> Iterator[dict[str, str]]:
    if not ports:
        yield {}
    elif ports[0][1:] == (0, LAST_PORT):
        yield {"Protocols": str(ports[0].protocol)}
    else:
        spans = [str(first) if first == last else f"{first}-{last}" for _, first, last in ports]
        yield from ({"Protocols": str(ports[0].protocol), key: each} for each in _joined(spans))


def _joined(items: Sequence[str]) -> Iterator[str]:
    for start in range(0, len(items), _MOST_IN_A_RULE):
        yield ",".join(items[start : start + _MOST_IN_A_RULE])


def _acl(name: str, action: str, way: str, more: Mapping[str, Any]) -> hns.Policy:
    settings = {"Id": f"{ACL_PREFIX}{way.lower()}-{name}", "Action": action, "Direction": way}
    return hns.Policy("ACL", {**settings, "RuleType": "Switch", **more})


def _is_acl(policy: hns.Policy) -> bool:
    return policy.type.lower() == "acl"


def _field(acl: hns.Policy, key: str) -> str:
    text = str(member(acl.settings, key) or "").lower()
    if key == "Protocols" and text == "256":  # Any.
        return ""
    return text or ("switch" if key == "RuleType" else "")
