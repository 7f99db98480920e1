"""One address family on a Linux node: VXLAN, plain routes, or both."""

import logging
import os
import time
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any

from cni.config import Address, Prefix
from flannel.backends.linux_leftovers import Leftovers
from flannel.backends.linux_pod_rules import PodRules
from flannel.backends.linux_rules import Rules, previous_lease
from flannel.backends.linux_tunnel import TunnelGuard
from flannel.backends.sweep import Sweeper
from flannel.backends.underlay import Underlay
from flannel.errors import check_writes
from flannel.model.netconf import NetConf
from flannel.model.options import Options
from vxlan import gateways, links, peers, routes, vtep
from vxlan.monitor import Expected, Monitor
from vxlan.netlink import Socket
from vxlan.peers import Peer

log = logging.getLogger(__name__)


def held_peers(config: NetConf) -> set[Peer]:
    """Those that the kernel has a whole path to. One with a plain route has no MAC."""
    found = gateways.held_peers(config.network)
    with Socket() as socket:
        if config.is_vxlan and (device := links.find(socket, config.name)):
            found |= peers.held_peers(device.ifindex, config.network)
    return found


def _source_address(underlay: Underlay) -> Address:
    """The public IP if any link has it, since that is the address that peers admit."""
    with Socket() as socket:
        is_local = any(each.ip == underlay.public_ip for each in links.addresses(socket))
    return underlay.public_ip if is_local else underlay.address


class LinuxBackend:
    def __init__(self, config: NetConf, options: Options) -> None:
        self._config, self._options = config, options
        self._rules, self._pod_rules = Rules(config, options), PodRules()
        previous = previous_lease(options)
        self._earlier_subnets, self._leftovers = previous.subnets, Leftovers(config, previous)
        self._guard = TunnelGuard(config)
        self._sweeper = Sweeper(options, None)
        self._expected = Expected()
        self.writes = 0
        if not os.path.exists("/proc/sys/net/bridge/bridge-nf-call-iptables"):
            log.warning("br_netfilter is not loaded: pods cannot reach Services on their own node")

    def prepare(
        self, underlay: Underlay, subnet: Prefix, mac: bytes | None, *, force_mac: bool
    ) -> bytes:
        config, self._expected.underlay = self._config, underlay.ifindex
        if not config.is_vxlan:
            return b""
        self._guard.prepare(subnet, underlay.name)
        wanted = vtep.Vtep(
            name=config.name,
            vni=config.vni,
            port=config.port,
            parent=underlay.ifindex,
            local=_source_address(underlay),
            mtu=config.pod_mtu(underlay.mtu),
            subnet=subnet,
            network=config.network,
            gbp=config.gbp,
            learning=config.learning,
            other_local=underlay.public_ip,
            earlier_subnets=self._earlier_subnets,
        )
        self._expected.vtep, mac, changes = vtep.ensure(wanted, mac, force_mac=force_mac)
        if changes:
            log.info("%s: %s", config.name, ", ".join(changes))
        self.writes += len(changes)
        return mac

    def held_peers(self) -> set[Peer]:
        has_plain_routes = self._config.direct_routing or not self._config.is_vxlan
        return {peer for peer in held_peers(self._config) if peer.mac or has_plain_routes}

    def sync(self, wanted: list[Peer]) -> Mapping[Peer, str]:
        return self._write(wanted, None)

    def replace(self, old: list[Peer], new: list[Peer]) -> bool:
        return not self._write(new, old)

    def _write(self, wanted: list[Peer], old: list[Peer] | None) -> Mapping[Peer, str]:
        config, expected, outcomes = self._config, self._expected, []
        direct: Collection[Peer] = () if config.is_vxlan else wanted
        if config.direct_routing:
            direct = gateways.on_link(expected.underlay, wanted)
        tunnelled = [peer for peer in wanted if peer.mac and peer not in direct]
        old_direct = old and [peer for peer in old if peer.mac not in expected.by_mac]
        old_tunnelled = old and [peer for peer in old if peer.mac in expected.by_mac]
        ended = expected.replace(old, direct, tunnelled)
        if old_direct is not None:
            outcomes.append(gateways.replace(expected.underlay, old_direct, direct))
        elif config.direct_routing or not config.is_vxlan:
            outcomes.append(gateways.sync(expected.underlay, config.network, direct, ended))
        if config.is_vxlan:
            outcomes.append(peers.sync(expected.vtep, config.network, tunnelled, old_tunnelled))
        writes = sum(each.writes for each in outcomes)
        self.writes += writes
        check_writes(writes, [failure for each in outcomes for failure in each.failures])
        return outcomes[0].unreachable

    def retire(self, subnet: Prefix, awaited: Set[Prefix]) -> None:
        self.writes += self._leftovers.remove(subnet, awaited)

    def admit(self, senders: Set[bytes]) -> None:
        if self._config.is_vxlan:
            self.writes += self._guard.admit(senders)

    def prepare_for_pods(self, subnet: Prefix) -> None:
        self.writes += self._rules.ensure(subnet)
        if self._options.ip_blackhole_route:
            with Socket() as socket:
                if routes.ensure_blackhole(socket, subnet):
                    log.info("added a blackhole route for %s", subnet)
                    self.writes += 1
        self.writes += self._pod_rules.ensure()

    def drift(self) -> list[Iterator[bool]]:
        return [self._kernel_events(), self._rule_checks(), self._sweeper.sweep_forever()]

    def keepalives(self) -> list[Iterator[bool]]:
        return [self._guard.renewals()] if self._config.is_vxlan else []

    def _kernel_events(self) -> Iterator[bool]:
        with Monitor(self._config.network, self._expected) as monitor:
            yield True  # Anything before this moment went unheard.
            while True:
                yield monitor.wait(1)

    def _rule_checks(self) -> Iterator[bool]:
        # Twice a period. Listening instead would slow every reload by kube-proxy.
        while True:
            time.sleep(self._options.iptables_resync / 2)
            drifted = [each.have_drifted() for each in (self._rules, self._guard, self._pod_rules)]
            yield any(drifted)

    def status(self) -> dict[str, Any]:
        return {}
