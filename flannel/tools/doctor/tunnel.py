"""Checks of a Linux node's VTEP: who sends into it, and its checksum offload."""

import os
import platform
import re
from collections.abc import Iterator

from pyroute2.ethtool.ioctl import EthtoolError, IoctlEthtool

from flannel.errors import FlannelError
from flannel.model.netconf import NetConf
from flannel.tools.doctor.check import Problem, some
from flannel.tools.survey.node import NodeSurvey
from vxlan.firewall.tunnel_filter import REMEMBERED_MINUTES, TunnelFilter

_OFFLOAD = "tx-checksum-ip-generic"
_FIRST_GOOD_KERNEL = (5, 7)  # Earlier ones can spoil a UDP checksum in NAT.


def senders(config: NetConf) -> Iterator[Problem]:
    guard = TunnelFilter(config.name)
    if not guard.is_on():
        cause = f"{config.name} takes packets from any host that can reach this node"
        yield Problem("warn", cause, "run our flanneld, or open the tunnel's port only to nodes")
        return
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


def checksum_offload(node: NodeSurvey, config: NetConf) -> Iterator[Problem]:
    """Offload is on by default and mostly right, so it is named only where it is known to harm."""
    if not _offloads_checksums(config.name):
        return
    if risk := _offload_risk(node, config):
        cause = f"{config.name} offloads checksums {risk}, where pings pass and TCP may not"
        yield Problem("warn", cause, f"if so, run `ethtool -K {config.name} {_OFFLOAD} off`")
    else:
        yield Problem("ok", f"{config.name} offloads checksums, with no known risk on this host")


def _offloads_checksums(name: str) -> bool:
    ethtool = IoctlEthtool(name)
    try:
        return bool(ethtool.get_features().is_active(_OFFLOAD))
    except EthtoolError as error:
        raise FlannelError(f"cannot read the features of {name}") from error
    finally:
        ethtool.close()


def _offload_risk(node: NodeSurvey, config: NetConf) -> str:
    own = node.underlay(config)
    if os.path.realpath(f"/sys/class/net/{own.name}/device/driver").endswith("/vmxnet3"):
        return "over VMware's vmxnet3"
    if own.public_ip != own.address:
        return "behind NAT"
    release = platform.release()
    is_old = tuple(map(int, re.findall(r"\d+", release)[:2])) < _FIRST_GOOD_KERNEL
    return f"on Linux {release}" if is_old else ""
