"""An endpoint's ACLs as nftables rules in its pod's namespace, which stands for its switch port.

This reads only the endpoint's document. Where HNS's behaviour is not known, it takes the worse: an
Allow wins a tie, and one ACL closes both directions, on the switch and in the host's firewall.
"""

import itertools

from hns.testing.documents import settings

_HOOKS = {"In": "input", "Out": "output"}
_ENDS = {"In": {"Local": "d", "Remote": "s"}, "Out": {"Local": "s", "Remote": "d"}}


def ruleset(endpoint):
    """One transaction, so that a change never leaves the port open."""
    acls, lines = settings(endpoint, "ACL"), ["add table ip acls", "delete table ip acls"]
    for (way, hook), layer in itertools.product(_HOOKS.items(), ("Switch", "Host")):
        own = [a for a in acls if (a["Direction"], a.get("RuleType", "Switch")) == (way, layer)]
        own.sort(key=lambda acl: (acl.get("Priority", 0), acl["Action"] != "Allow"))
        rules = [f"{hook[0]}if lo accept", "ct state established,related accept"]
        rules += filter(None, map(_rule, own))
        if acls:
            head = f"type filter hook {hook} priority 0; policy drop"
            lines.append(
                f"table ip acls {{ chain {way}{layer} {{ {'; '.join([head, *rules])}; }}; }}"
            )
    return "\n".join(lines)


def _rule(acl):
    """An absent or empty list matches everything."""
    matches = [f"meta l4proto {{ {acl['Protocols']} }}"] if acl.get("Protocols") else []
    for end, letter in _ENDS[acl["Direction"]].items():
        if listed := acl.get(f"{end}Addresses"):
            if not (ipv4 := [each for each in listed.split(",") if ":" not in each]):
                return None
            matches.append(f"ip {letter}addr {{ {', '.join(ipv4)} }}")
        if listed := acl.get(f"{end}Ports"):
            matches.append(f"th {letter}port {{ {listed} }}")
    return " ".join([*matches, "accept" if acl["Action"] == "Allow" else "drop"])
