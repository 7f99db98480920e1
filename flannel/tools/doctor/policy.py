"""Checks for a node where our NetworkPolicy enforcer has been turned on."""

from collections.abc import Iterator

import hns
from cni import policy_gate
from flannel.policy import switch
from flannel.tools.doctor.check import Problem
from flannel.tools.survey.node import NodeSurvey
from hns.document import member

_DSR = 1
_ACL_IDS = {"azure-acl-": "Azure's NPM", "allow-host-to-endpoint": "Calico"}


def enforcer(node: NodeSurvey) -> Iterator[Problem]:
    if not switch.is_running(node.subnet_file):
        program = policy_gate.enforcing_program(node.subnet_file)
        cause = "NetworkPolicy is on and its enforcer is not running, so no pod can start"
        remedy = f"start `{program} --network-policy`, or `{program}` alone to turn policy off"
        yield Problem("fail", cause, remedy)
    for name in sorted(_on_windows(node.client) if node.client else _on_linux()):
        cause = f"{name} also has NetworkPolicy rules here, and a connection must pass both"
        if node.client:
            cause = f"{name} also writes pods' ACLs, and each program undoes the other's"
        yield Problem("warn", cause, "turn one off, and remove the rules that it leaves")


def dsr(node: NodeSurvey) -> Iterator[Problem]:
    """kube-proxy uses DSR for every ClusterIP or for none. For NodePorts it varies."""
    assert node.client is not None
    effect = "so selectors do not match a client that comes through a Service"
    if not (version := node.client.version()).supports("DSR"):
        yield Problem("fail", f"HNS {version} has no DSR, {effect}", "install Windows's updates")
    elif not (balancers := node.client.load_balancers()):
        yield Problem("not checked", "kube-proxy has made no load balancer yet")
    elif not any(each.flags & _DSR for each in balancers):
        remedy = "run `pyflannel kube-proxy-config --update=FILE`, and restart kube-proxy"
        yield Problem("fail", f"kube-proxy does not use DSR, {effect}", remedy)


def _on_linux() -> set[str]:
    from flannel.tools.doctor.netfilter.host import Firewall

    return Firewall(4).other_enforcers


def _on_windows(client: hns.Client) -> set[str]:
    local = (each for each in client.endpoint_summaries() if not each.is_remote)
    acls = (acl for each in local for acl in client.endpoint(each.id).policies_of("ACL"))
    ids = {str(member(acl.settings, "Id")) for acl in acls}
    return {name for start, name in _ACL_IDS.items() if any(i.startswith(start) for i in ids)}
