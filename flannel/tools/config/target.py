"""The node that a config is for."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import NamedTuple

import hns
from flannel.backends.underlay import Host
from flannel.tools.config import forgetting
from flannel.tools.config.presets import Preset


class Target(NamedTuple):
    preset: Preset
    windows: bool
    host: Host | None  # None unless the node is this machine.
    kubeconfig: str | None = None
    conf_dir: str | None = None
    discovers: bool = True
    net_conf: str | None = None  # The path of one that is given, and so not written.
    client: hns.Client | None = None  # This machine's, if it is a Windows node.
    service_flags: Sequence[str] | None = None  # The user's, if the daemon is to be a service.
    earlier_flags: Sequence[str] = ()  # Those of the service that an earlier install made.
    forgotten: forgetting.Forgotten = MappingProxyType({})
    cluster_plugins: Sequence[str] = ()  # Those that an earlier install took from cni-conf.json.
