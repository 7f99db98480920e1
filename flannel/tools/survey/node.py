"""This node's settings and lease, each from the best source that it has."""

import argparse
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import hns
from cni import subnet_env
from cni.config import Field, Prefix
from cni.subnet_env import SubnetEnv
from flannel.backends.underlay import Locator, Underlay
from flannel.daemon import flags
from flannel.errors import FlannelError, SetupError
from flannel.inputs.host_process import in_sandbox
from flannel.inputs.reading import load_json, reading
from flannel.model import netconf
from flannel.model.lease import Claim, Lease
from flannel.model.netconf import NetConf
from flannel.model.netconf.host_gw import HostGw
from flannel.tools.config.conf_dir import check_directory, load
from flannel.tools.config.rehearsal import chain
from flannel.tools.survey import daemon, layout, store
from flannel.tools.survey.facts import fact, if_known
from flannel.tools.survey.system import Device, System, holds_subnet


class NodeSurvey:
    """What `status` and `doctor` know of this node. Each fact is looked up once, when asked for.

    A fact that cannot be found out raises one of TRANSIENT_ERRORS, with the reason.

    `overrides` are flanneld's flags by name, and take the place of those that the daemon has.
    """

    def __init__(
        self,
        subnet_file: str,
        client: hns.Client | None,
        overrides: Mapping[str, str],
        *,
        conf_dir: str | None = None,
        bin_dir: str | None = None,
    ) -> None:
        self.subnet_file, self.client, self._overrides = subnet_file, client, overrides
        self.daemon, self.system = daemon.read(subnet_file), _system(client)
        runtime, self.runtime_error = layout.find(conf_dir, bin_dir, windows=client is not None)
        self.conf_dir, self.bin_dirs = runtime
        self.bin_dir = self.bin_dirs[0]
        self._named_flags = store.chosen(self.daemon.flags, overrides)
        try:
            self.flags: argparse.Namespace = flags.from_status(self._named_flags)
        except ValueError as error:
            raise SetupError(f"flanneld's flags cannot be used: {error}") from error

    @property
    def has_store(self) -> bool:
        return store.is_named(self._named_flags, self.flags)

    @fact
    def env(self) -> SubnetEnv:
        with reading(self.subnet_file):
            return subnet_env.load(self.subnet_file)

    @fact
    def configs(self) -> list[NetConf]:
        with reading("net-conf"):
            return netconf.parse(self._net_conf(), windows=self.client is not None)

    @fact
    def leases(self) -> dict[str, Lease]:
        if not self.has_store:
            raise FlannelError(f"the lease store is unknown; pass {store.CHOICES}")
        return store.leases(self.flags, lambda: self.configs[0])

    @fact
    def name(self) -> str:
        if named := self._overrides.get("node-name") or self.daemon.node or self.flags.node_name:
            return str(named)
        held = {address for each in self.system.host.adapters() for address in each.addresses}
        env = if_known(lambda: self.env)
        claims = [(name, lease.claim(v)) for name, lease in self.leases.items() for v in (4, 6)]
        names = [name for name, claim in claims if claim.public_ip in held]
        names += [name for name, claim in claims if env and claim.subnet in env.subnets]
        if not names:
            raise FlannelError("no lease has this host's address or subnet; pass --node-name")
        return max(names, key=names.count)

    @fact
    def windows_nodes(self) -> set[str]:
        return store.windows_nodes(self.flags, self.leases)

    @fact
    def conflist(self) -> Field:
        path, _ = check_directory(self.conf_dir)
        if not path:
            raise FlannelError(f"no CNI config of flannel's is in use in {self.conf_dir}")
        return load(path)

    @fact
    def plugin(self) -> Field:
        """The conflist's first. Unset if there is none, so that every key has its default."""
        return if_known(lambda: chain(self.conflist)[0]) or Field(None)

    @fact
    def ipam_dir(self) -> str:
        written = self.plugin["ipam"]["dataDir"].text(self.flags.ipam_dir)
        return self._overrides.get("ipam-dir", written)

    def claim(self, config: NetConf) -> Claim:
        return self.leases.get(self.name, Lease()).claim(config.network.version)

    def subnet(self, config: NetConf) -> Prefix:
        """The lease's, or without the store, subnet.env's."""
        if subnet := if_known(lambda: self.claim(config).subnet):
            return subnet
        for subnet in self.env.subnets:
            if subnet.version == config.network.version:
                return subnet
        raise FlannelError(f"this node has no IPv{config.network.version} subnet")

    def device(self, config: NetConf) -> Device | None:
        devices = self.system.devices(config.network.version)
        return next((each for each in devices if each.name == config.name), None)

    def underlay(self, config: NetConf) -> Underlay:
        """The one that the daemon has chosen, or else the one that its flags would choose."""
        host, options, chosen = self.system.host, flags.options(self.flags), self.daemon.address
        if not self.daemon.flags and (device := self.device(config)):
            chosen = device.local
        is_held = any(chosen in adapter.addresses for adapter in host.adapters())
        if chosen and is_held and chosen.version == config.network.version:
            options = dataclasses.replace(options, iface=[str(chosen)])
        published = if_known(lambda: self.claim(config).public_ip)
        return Locator(host, options, config.network.version).locate(published)

    def _net_conf(self) -> Field:
        path = in_sandbox(self.flags.net_config_path)
        if "net-config-path" in self._overrides:
            return load_json(path)
        if self.daemon.net_conf:
            return Field(self.daemon.net_conf)
        if self.has_store and store.is_etcd(self.flags):
            return Field(store.etcd_net_conf(self.flags))
        return load_json(path) if os.path.exists(path) else Field(self._net_conf_in_effect())

    def _net_conf_in_effect(self) -> dict[str, Any]:
        """Go's flanneld has its file inside its container, but what it has set up can be seen."""
        first = self.env.subnets[0]
        networks = {each.version: str(each) for each in reversed(self.env.networks)}
        document = {"EnableIPv4": 4 in networks, "Network": networks.get(4)}
        document |= {"EnableIPv6": 6 in networks, "IPv6Network": networks.get(6)}
        devices = self.system.devices(first.version)
        ours = [each for each in devices if holds_subnet(each, first)]
        # A lone one with another subnet shows that subnet.env is stale.
        named = [each for each in devices if each.name.startswith(("flannel", "cbr0"))]
        if len(devices := ours or named) == 1:
            (device,) = devices
            backend = {
                "Type": device.backend,
                "Name": device.name,
                "VNI": device.vni,
                "Port": device.port,
            }
            return document | {"Backend": backend}
        routed = HostGw(self.env.networks[0])
        if not devices and self.system.peers(routed):
            return document | {"Backend": {"Type": routed.backend}}
        raise FlannelError("the backend is unknown; pass --net-config-path")


def _system(client: hns.Client | None) -> System:
    if client:
        from flannel.tools.survey.windows import Windows

        return Windows(client)
    from flannel.tools.survey.linux import Linux

    return Linux()
