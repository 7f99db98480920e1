"""Windows Firewall's settings, from the registry: netsh's listings are in the system's language."""

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

LOCAL = r"SYSTEM\CurrentControlSet\Services\SharedAccess\Parameters\FirewallPolicy"
_GROUP_POLICY = r"SOFTWARE\Policies\Microsoft\WindowsFirewall"
# Each one's key among the local settings, by its name in rules and in group policy.
_PROFILES = {"Domain": "Domain", "Private": "Standard", "Public": "Public"}
_NARROWING = ("App", "Svc", "AppPkgId", "LUOwn", "LPort2_20", "LPort2_24", "LPort2_29")
_UDP = "17"


class Profile(NamedTuple):
    """One that is on. Which of them an adapter is in, the registry does not say."""

    name: str
    admits_by_default: bool
    rules: list[str]  # As in "v2.30|Action=Allow|Active=TRUE|Dir=In|Protocol=17|LPort=4789|".
    has_local_rules: bool = True  # Group policy can leave only its own rules in force.
    allows_exceptions: bool = True  # Without them, nothing comes in, whatever the rules say.

    def admits_udp(self, port: int) -> bool:
        if not self.allows_exceptions:
            return False
        rules = [_fields(rule) for rule in self.rules]
        covering = [rule for rule in rules if _covers(rule, self.name, port)]
        # A block for only some senders may not be for nodes; an allow for some probably is.
        blocks = [r for r in covering if r.get("Action") == ["Block"] and "RA4" not in r]
        allows = [r for r in covering if r.get("Action") == ["Allow"]]
        return not blocks and (bool(allows) or self.admits_by_default)


def profiles() -> dict[str, Profile | None]:
    """Each firewall profile, or None for one that is off. Raises OSError if unreadable."""
    local_rules, policy_rules = (
        [str(rule) for rule in _values(rf"{root}\FirewallRules").values()]
        for root in (LOCAL, _GROUP_POLICY)
    )
    found: dict[str, Profile | None] = {}
    for name, key in _PROFILES.items():
        policy = _values(rf"{_GROUP_POLICY}\{name}Profile")
        held = _values(rf"{LOCAL}\{key}Profile") | policy
        if "EnableFirewall" not in held:
            raise OSError(f"the registry has no settings for Windows Firewall's {name} profile")
        is_merged = policy.get("AllowLocalPolicyMerge") != 0
        profile = Profile(
            name,
            admits_by_default=held.get("DefaultInboundAction") == 0,
            rules=[*local_rules, *policy_rules] if is_merged else policy_rules,
            has_local_rules=is_merged,
            allows_exceptions=not held.get("DoNotAllowExceptions"),
        )
        found[name] = profile if held["EnableFirewall"] else None
    return found


def _fields(rule: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for key, _, value in (part.partition("=") for part in rule.split("|")):
        found.setdefault(key, []).append(value)
    return found


def _covers(rule: dict[str, list[str]], profile: str, port: int) -> bool:
    ports = [*rule.get("LPort", []), *rule.get("LPort2_10", [])]
    return (
        (rule.get("Active"), rule.get("Dir")) == (["TRUE"], ["In"])
        and profile in rule.get("Profile", [profile])
        and _UDP in rule.get("Protocol", [_UDP])
        and not any(key in rule for key in _NARROWING)
        and (not ports or _among(port, ports))
    )


def _among(port: int, listed: Iterable[str]) -> bool:
    spans = (each.split("-") for each in listed if each.replace("-", "", 1).isdecimal())
    return any(int(span[0] or 0) <= port <= int(span[-1] or 0) for span in spans)


def _values(path: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if sys.platform == "win32":
        import winreg

        try:
            key = winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, path)
        except FileNotFoundError:
            return found
        with key:
            for index in range(winreg.QueryInfoKey(key)[1]):
                name, value, _ = winreg.EnumValue(key, index)
                found[name] = value
    return found
