"""The check of who sends into a Linux node's tunnel."""

from collections.abc import Iterator

from flannel.tools.doctor.check import Problem, some
from flannel.tools.survey.node import Node
from vxlan.firewall.tunnel_filter import REMEMBERED_MINUTES, TunnelFilter


def senders(node: Node) -> Iterator[Problem]:
    for config in node.configs:
        if not config.is_vxlan:
            yield Problem("ok", "host-gw has no tunnel")
            continue
        guard = TunnelFilter(config.name)
        if not guard.is_on():
            cause = f"{config.name} takes packets from any host that can reach this node"
            yield Problem(
                "warn", cause, "run our flanneld, or open the tunnel's port only to nodes"
            )
            continue
        refused, when = guard.refused(), f"in the last {REMEMBERED_MINUTES} minutes"
        if hosts := [str(each) for each in refused if each not in config.network]:
            cause = f"{when}, VXLAN packets were dropped from {some(hosts)}, which no node lists"
            remedy = (
                "if a node sends from such an address, as through NAT, add it to TunnelSources in "
                "net-conf.json and restart flanneld; if not, find out what that host is"
            )
            yield Problem("warn", cause, remedy)
        if pods := [str(each) for each in refused if each in config.network]:
            cause = f"{when}, VXLAN packets that {some(pods)} sent to a node were dropped"
            yield Problem("warn", cause, "a pod's own tunnel needs another VNI or port than ours")
