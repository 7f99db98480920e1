"""Checks of a Windows node's HNS, adapters and firewall."""

from collections.abc import Iterator

import hns
from flannel.errors import FlannelError
from flannel.model.netconf import NetConf
from flannel.model.netconf.vxlan import WINDOWS_PORT
from flannel.tools.doctor.check import START_FLANNELD, Problem, some
from flannel.tools.survey.node import NodeSurvey
from hns import firewall as windows_firewall

_OPEN_THE_PORT = (
    'run `netsh advfirewall firewall add rule name="pyflannel VXLAN" dir=in action=allow '
    f"protocol=UDP localport={WINDOWS_PORT}`, and remove any rule that blocks the port"
)


def hns_version(node: NodeSurvey) -> Iterator[Problem]:
    try:
        version = _client(node).version()
    except hns.UnavailableError as error:
        remedy = "install the Containers feature, and run `Start-Service hns`"
        yield Problem("fail", f"HNS does not answer: {error}", remedy)
        return
    if not version.supports("RemoteSubnetRoute"):
        cause = f"HNS is {version}, and flannel needs 9.2"
        yield Problem("fail", cause, "use Windows Server 2019 or later, with its updates")


def forwarding(node: NodeSurvey, config: NetConf) -> Iterator[Problem]:
    host = _client(node).host
    for address in (node.underlay(config).address, node.subnet(config)[2]):
        if (adapter := host.adapter_with(address)) is None:
            yield Problem("fail", f"no adapter has {address}, the pods' gateway", START_FLANNELD)
        elif not host.is_forwarding(adapter.ifindex):
            yield Problem("fail", f"{adapter.name} does not forward", START_FLANNELD)


def firewall() -> Iterator[Problem]:
    profiles = windows_firewall.profiles()
    shut = [each for each in profiles.values() if each and not each.admits_udp(WINDOWS_PORT)]
    by_reason: dict[tuple[str, str], list[str]] = {}
    for profile in shut:
        by_reason.setdefault(_why_shut(profile), []).append(profile.name)
    for (reason, remedy), names in by_reason.items():
        cause = f"Windows Firewall does not admit UDP {WINDOWS_PORT} in: {', '.join(names)}{reason}"
        yield Problem("fail" if len(shut) == len(profiles) else "warn", cause, remedy)


def _why_shut(profile: windows_firewall.Profile) -> tuple[str, str]:
    if not profile.allows_exceptions:
        remedy = 'turn off "Block all incoming connections", in group policy if it is set there'
        return "; DoNotAllowExceptions is set, so no rule counts", remedy
    if not profile.has_local_rules:
        remedy = f"allow inbound UDP {WINDOWS_PORT} in the group policy itself"
        return "; group policy has AllowLocalPolicyMerge=0, so no local rule counts", remedy
    return "", _OPEN_THE_PORT


def lost_pods(node: NodeSurvey) -> Iterator[Problem]:
    if not node.daemon.is_running:
        raise FlannelError("only a running flanneld of ours keeps track of them")
    if lost := [f"{pod} ({address})" for pod, address in node.daemon.lost_pods.items()]:
        yield Problem("fail", f"HNS has no endpoint for {some(lost)}", "delete the pods")


def nat_exceptions(node: NodeSurvey) -> Iterator[Problem]:
    if not node.daemon.is_running:
        raise FlannelError("only a running flanneld of ours compares them")
    if node.daemon.document.get("oldNatPods") is None:
        raise FlannelError("flanneld has not been able to compare them; see its log")
    if old := node.daemon.old_nat_pods:
        pod, how = next(iter(old.items()))
        cause = f"{some(list(old))} kept old NAT exceptions; the list of {pod} {how}"
        yield Problem("fail", cause, "delete the pods, so that they start again with the new list")


def _client(node: NodeSurvey) -> hns.Client:
    assert node.client is not None
    return node.client
