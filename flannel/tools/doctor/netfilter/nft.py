"""nftables' filter chains, as `nft --json list ruleset` prints them."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from ipaddress import ip_address, ip_network
from typing import Any

from flannel.tools.doctor.netfilter import walk
from flannel.tools.doctor.netfilter.walk import Fate, Match, Packet, Step
from vxlan.firewall.tunnel_filter import is_filter_table

# Of our NetworkPolicy enforcer, and of the Kubernetes project's.
POLICY_TABLES = ("pyflannel-policy", "kube-network-policies")

_FAMILIES = {4: "ip", 6: "ip6"}
_VERDICTS = {"accept": "accept", "drop": "drop", "reject": "drop", "return": "return"}
_NEUTRAL = {"counter", "log", "mangle", "notrack", "continue", "flow"}
_OF_ANOTHER_PROTOCOL = object()

Table = tuple[str, str]  # Its family and its name.


class Ruleset:
    def __init__(self, listing: dict[str, Any]) -> None:
        self._hooked: list[dict[str, Any]] = []
        self._rules: dict[tuple[Table, str], list[Any]] = defaultdict(list)
        self._sets: dict[tuple[Table, str], list[Any]] = {}
        for entry in listing["nftables"]:
            ((kind, body),) = entry.items()
            table = (body.get("family"), body.get("table"))
            if kind == "chain" and body.get("type") == "filter":
                self._hooked.append(body)
            elif kind == "rule":
                self._rules[table, body["chain"]].append(body)
            elif kind in ("set", "map"):
                self._sets[table, f"@{body['name']}"] = body.get("elem", [])

    def fates(self, packet: Packet) -> dict[str, Fate]:
        """By each chain that the packet has to pass, as in "inet filter input"."""
        found = {}
        families: tuple[str, ...] = ("inet", _FAMILIES[packet.source.version])
        if packet.layer != "ip":
            families = (packet.layer,)
        for chain in self._hooked:
            table, name = (chain["family"], chain["table"]), chain["name"]
            if chain["hook"] != packet.hook or is_left_out(table[1]):
                continue
            if table[0] in families:
                fate = walk.fate(name, chain["policy"], partial(self._steps, packet, table))
                if packet.layer == "netdev":
                    fate = _on_devices(fate, chain.get("dev"), packet.inbound or packet.outbound)
                found[" ".join([*table, name])] = fate
        return found

    def _steps(self, packet: Packet, table: Table, chain: str) -> Iterator[Step]:
        for rule in self._rules[table, chain]:
            text = f"the rule with handle {rule.get('handle')} in the chain {chain}"
            yield from (
                each._replace(text=text) for each in self._rule(packet, table, rule["expr"])
            )

    def _rule(self, packet: Packet, table: Table, statements: list[Any]) -> Iterator[Step]:
        match: Match = True
        for statement in statements:
            ((kind, body),) = statement.items()
            if kind == "match":
                match = walk.all_of([match, self._match(packet, table, body)])
            elif kind == "vmap":
                held = _field(packet, body["key"])
                for key, verdict in self._members(table, body["data"]):
                    yield _step(walk.all_of([match, _equals(held, key)]), verdict)
            elif kind in (*_VERDICTS, "jump", "goto", "queue"):
                yield _step(match, statement)
            elif kind == "xt" and (body or {}).get("name") == "REJECT":
                yield Step(match, "drop")
            elif kind not in _NEUTRAL:
                match = walk.all_of([match, None])

    def _match(self, packet: Packet, table: Table, body: dict[str, Any]) -> Match:
        if (held := _field(packet, body["left"])) is _OF_ANOTHER_PROTOCOL:
            return False
        match = walk.any_of(_equals(held, each) for each in self._members(table, body["right"]))
        if match is None or body["op"] not in ("==", "in", "!="):
            return None
        return not match if body["op"] == "!=" else match

    def _members(self, table: Table, value: Any) -> list[Any]:
        if isinstance(value, str) and (table, value) in self._sets:
            return self._sets[table, value]
        value = value.get("set", value) if isinstance(value, dict) else value
        return value if isinstance(value, list) else [value]


def is_left_out(table: str) -> bool:
    """kube-proxy's rules concern Services alone, and ours have checks of their own."""
    return table == "kube-proxy" or is_filter_table(table) or table.startswith(POLICY_TABLES)


def _on_devices(fate: Fate, devices: str | list[str] | None, link: str) -> Fate:
    if devices is None:  # Older versions of nft do not list them.
        return Fate(False if fate.drops is False else None)
    return fate if link in ([devices] if isinstance(devices, str) else devices) else Fate(False)


def _step(match: Match, verdict: dict[str, Any]) -> Step:
    ((kind, body),) = verdict.items()
    if kind in ("jump", "goto"):
        return Step(match, kind, body["target"])
    return Step(False if kind == "continue" else match, _VERDICTS.get(kind, "unknown"))


def _field(packet: Packet, expression: Any) -> object:
    """The packet's value for it, or None if we do not know."""
    version = packet.source.version
    match expression:
        case {"payload": {"protocol": protocol, "field": name}}:
            if protocol not in (_FAMILIES[version], packet.protocol, "th", "ether"):
                return _OF_ANOTHER_PROTOCOL
            fields = {"saddr": packet.source, "daddr": packet.destination}
            ports = dict(zip(("sport", "dport"), packet.ports, strict=True))
            if name in ("protocol", "nexthdr"):
                return packet.protocol
            return None if protocol == "ether" else fields.get(name, ports.get(name))
        case {"meta": {"key": "iif" | "iifname"}}:
            return packet.inbound
        case {"meta": {"key": "oif" | "oifname"}}:
            return packet.outbound
        case {"meta": {"key": key}}:
            return {"l4proto": packet.protocol, "nfproto": f"ipv{version}"}.get(key)
        case {"ct": {"key": key}}:
            return {"state": packet.state, "status": ""}.get(key)
    return None


def _equals(held: Any, wanted: Any) -> Match:
    if held is None or held is _OF_ANOTHER_PROTOCOL:
        return None if held is None else False
    with suppress(TypeError, ValueError):
        match wanted:
            case {"elem": {"val": value}}:
                return _equals(held, value)
            case {"prefix": {"addr": address, "len": length}}:
                return held in ip_network((address, length))
            case {"range": ends}:
                low, high = ends if isinstance(held, int) else map(ip_address, ends)
                return bool(low <= held <= high)
            case str() if isinstance(held, str):
                return walk.is_named(held, wanted, "*")
            case int() if isinstance(held, int):
                return held == wanted
            case str():
                return bool(held == ip_address(wanted))
    return None
