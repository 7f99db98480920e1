"""One address family on a Linux node."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Set
from functools import partial
from typing import Any

from cni.cleanup import attempt_all
from cni.config import Prefix
from flannel.backends.interface import backend_module
from flannel.backends.linux.datapath import Datapath
from flannel.backends.linux.leftovers import Leftovers
from flannel.backends.linux.pod_bridge import PodBridge
from flannel.backends.linux.pod_rules import PodRules
from flannel.backends.linux.rules import Rules, previous_lease
from flannel.backends.sweep import Sweeper
from flannel.backends.underlay import Underlay
from flannel.clients import workers
from flannel.errors import check_writes
from flannel.model.faults import Fault, FaultKind
from flannel.model.netconf import NetConf
from flannel.model.options import Options
from vxlan.comparison import Comparison
from vxlan.monitor import Expected, Monitor
from vxlan.netlink import Socket
from vxlan.peers import Outcome, Peer
from vxlan.routes import ensure_blackhole

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_COMPARISONS = 600  # In case the kernel has changed a peer and not said so.


def held_peers(config: NetConf) -> set[Peer]:
    """The peers that the kernel has a whole path to. A peer with a plain route has no MAC."""
    return _datapath(config, Expected()).peers_in_kernel()


def _datapath(config: NetConf, expected: Expected) -> Datapath[Any]:
    datapath: Datapath[Any] = backend_module(__name__, config).DATAPATH(config, expected)
    return datapath


def warn_of_missing_modules() -> None:
    if not os.path.exists("/proc/sys/net/bridge/bridge-nf-call-iptables"):
        log.warning("br_netfilter is not loaded: pods cannot reach Services on their own node")


class LinuxBackend:
    """The firewall rules, clean-up and watches that every backend needs, around its datapath."""

    def __init__(self, config: NetConf, options: Options) -> None:
        self._config, self._options = config, options
        self._rules, self._pod_rules = Rules(config, options), PodRules()
        previous = previous_lease(options)
        self._expected, self._bridge = Expected(), PodBridge()
        self._datapath = _datapath(config, self._expected)
        self._earlier_subnets = previous.subnets
        self._leftovers = Leftovers(config, previous, self._datapath)
        self._sweeper = Sweeper(options, None)
        self._writes = 0
        self._is_listening, self._comparison_due = False, 0.0

    @property
    def writes(self) -> int:
        return self._writes + self._datapath.writes

    def reconfigure(self, config: NetConf) -> None:
        self._config = config
        self._rules.reconfigure(config)
        self._datapath.reconfigure(config)

    def prepare(
        self, underlay: Underlay, subnet: Prefix, mac: bytes | None, *, force_mac: bool
    ) -> bytes:
        self._expected.underlay = underlay.ifindex
        self._expected.addresses = {underlay.address.packed, underlay.public_ip.packed}
        before = self._datapath.writes
        mac = self._datapath.prepare(
            underlay, subnet, self._earlier_subnets, mac, force_mac=force_mac
        )
        if self._datapath.writes != before:
            self._expected.are_peers_suspect = True
        return mac

    def held_peers(self) -> set[Peer]:
        held = self._datapath.peers_in_kernel()
        return {peer for peer in held if peer.mac or self._datapath.has_plain_routes}

    def sync(
        self, wanted: list[Peer], give_way: Callable[[], bool] = lambda: False
    ) -> Mapping[Peer, Fault]:
        self._expected.are_peers_suspect = False  # First, so that no event meanwhile is lost.
        with Comparison(self._expected, give_way) as socket:
            outcomes = self._datapath.compare(socket, wanted)
        self._writes -= socket.dropped
        faults = self._note(outcomes)
        # A route to an unreachable peer's LAN is not among the events that we hear of.
        self._comparison_due = 0 if faults else time.monotonic() + _SECONDS_BETWEEN_COMPARISONS
        return faults

    def needs_sync(self) -> bool:
        is_quiet = self._is_listening and not self._expected.are_peers_suspect
        return not is_quiet or time.monotonic() >= self._comparison_due

    def replace(self, old: list[Peer], new: list[Peer]) -> bool:
        return not self._note(self._datapath.replace(old, new))

    def _note(self, outcomes: list[Outcome]) -> Mapping[Peer, Fault]:
        writes = sum(each.writes for each in outcomes)
        self._writes += writes
        check_writes(writes, [failure for each in outcomes for failure in each.failures])
        return dict.fromkeys(outcomes[0].unreachable, Fault(FaultKind.NOT_ON_LAN))

    def retire(self, subnet: Prefix, awaited: Set[Prefix]) -> None:
        self._writes += self._leftovers.remove(subnet, awaited)

    def admit(self, senders: Set[bytes], changed: Set[bytes] | None = None) -> None:
        self._datapath.admit(senders, changed)

    def prepare_for_pods(self, subnet: Prefix) -> None:
        attempt_all([partial(self._ensure_bridge, subnet), partial(self._ensure_rules, subnet)])

    def _ensure_bridge(self, subnet: Prefix) -> None:
        self._writes += self._bridge.ensure(subnet)
        self._expected.bridge = self._bridge.ifindex

    def _ensure_rules(self, subnet: Prefix) -> None:
        self._writes += self._rules.ensure(subnet)
        if self._options.ip_blackhole_route:
            with Socket() as socket:
                if ensure_blackhole(socket, subnet):
                    log.info("added a blackhole route for %s", subnet)
                    self._writes += 1
        self._writes += self._pod_rules.ensure()

    def drift(self) -> list[Iterator[bool]]:
        return [self._kernel_events(), self._rule_checks(), self._sweeper.sweep_forever()]

    def keepalives(self) -> list[Iterator[bool]]:
        return self._datapath.keepalives()

    def _kernel_events(self) -> Iterator[bool]:
        with Monitor(self._config.network, self._expected) as monitor:
            self._expected.are_peers_suspect = self._is_listening = True
            yield True  # Anything before this moment went unheard.
            for _ in workers.slices(None, monitor.fileno()):
                yield monitor.has_news()

    def _rule_checks(self) -> Iterator[bool]:
        # Twice a period. Listening instead would slow every reload by kube-proxy.
        while True:
            workers.sleep(self._options.iptables_resync / 2)
            drifted = [
                each.have_drifted() for each in (self._rules, self._datapath, self._pod_rules)
            ]
            yield any(drifted)

    def status(self) -> dict[str, Any]:
        return {"sweep": self._sweeper.counts()}
