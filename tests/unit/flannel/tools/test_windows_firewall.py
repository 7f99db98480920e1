"""What doctor says when group policy overrides the local firewall rule."""

import pytest

from flannel.tools.doctor import windows
from hns import firewall

ALLOW = {"ours": "v2.30|Action=Allow|Active=TRUE|Dir=In|Protocol=17|LPort=4789|"}
POLICY = r"SOFTWARE\Policies\Microsoft\WindowsFirewall"


@pytest.mark.parametrize(
    ("setting", "policy_rules", "named"),
    [
        ({"AllowLocalPolicyMerge": 1, "DoNotAllowExceptions": 0}, {}, None),
        ({"AllowLocalPolicyMerge": 0}, {}, "AllowLocalPolicyMerge=0"),
        ({"AllowLocalPolicyMerge": 0}, ALLOW, None),
        ({"DoNotAllowExceptions": 1}, ALLOW, "DoNotAllowExceptions"),
    ],
)
def test_group_policy_is_named(monkeypatch, setting, policy_rules, named):
    registry = {rf"{firewall.LOCAL}\FirewallRules": ALLOW, rf"{POLICY}\FirewallRules": policy_rules}
    for name in ("Domain", "Private", "Public"):
        registry[rf"{POLICY}\{name}Profile"] = {"EnableFirewall": 1} | setting
    monkeypatch.setattr(firewall, "_values", lambda path: registry.get(path, {}))
    problems = [(each.verdict, named in each.cause) for each in windows.firewall()]
    assert problems == ([("fail", True)] if named else [])
