"""Keeping a Linux node's tunnel filter as the leases want it, and logging whom it refuses."""

import logging
import re
import threading
import time
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress

from cni.config import Address, Prefix
from cni.endpoint import LinuxLink
from flannel.clients import workers
from flannel.model.netconf.vxlan import Vxlan
from vxlan import links, vtep
from vxlan.firewall.nftables_elements import outside_changes
from vxlan.firewall.nftables_state import Snapshot
from vxlan.firewall.tunnel_filter import LIFETIME_SECONDS, Policy, TunnelFilter
from vxlan.netlink import Socket

log = logging.getLogger(__name__)

_RENEW_SECONDS = LIFETIME_SECONDS / 3
_SECONDS_BETWEEN_REPORTS = 60
_MOST_NAMED = 10


class TunnelGuard:
    """The wanted state of one VTEP's filter. Passes, drift checks and renewals share it."""

    def __init__(self, config: Vxlan) -> None:
        self._config, self._filter = config, TunnelFilter(config.name)
        self._lock = threading.Lock()
        self._policy: Policy | None = None
        self._rules: Snapshot | None = None  # As they were written. None if they must be again.
        self._nodes: set[bytes] = set()
        self._compared_at: int | None = None  # `outside_changes`, when all was last found in place.
        self._reported: set[Address] = set()
        self._next_report = 0.0

    def prepare(self, subnet: Prefix, underlay: str, sources: Sequence[Prefix]) -> None:
        config = self._config
        pod_links = sorted({config.name, LinuxLink().bridge, *_gateways(subnet)} - {underlay})
        port = config.port or vtep.kernel_port()
        policy = Policy(config.vni, port, subnet, pod_links, sources)
        with self._lock:
            if policy != self._policy:
                self._policy, self._rules = policy, None

    def admit(self, nodes: Set[bytes], changed: Set[bytes] | None) -> int:
        """After `prepare`. Returns the number of writes."""
        with self._lock:
            if changed is None:
                changed = self._nodes.symmetric_difference(nodes)
            new = {each for each in changed if each in nodes and each not in self._nodes}
            gone = {each for each in changed if each in self._nodes and each not in nodes}
            self._nodes ^= new | gone
            if self._policy is None or (self._rules and not new and not gone):
                return 0
            rules, self._rules = self._rules, None
            if rules:
                with suppress(OSError):  # The table may be gone.
                    self._filter.change_nodes(add=new, delete=gone)
                    self._rules = rules
            if self._rules is None:
                self._filter.write(self._policy, self._nodes)
                self._rules = self._filter.rules()
                log.info("%s takes packets only from nodes", self._config.name)
            return 1

    def have_drifted(self) -> bool:
        with self._lock:
            with suppress(OSError):  # The pass will meet it too, and report it.
                if self._rules is None or self._is_whole():
                    return False
            self._rules = None
            return True

    def _is_whole(self) -> bool:
        if (changes := outside_changes()) == self._compared_at:
            return not self._filter.has_expired()
        if self._filter.rules() != self._rules or self._filter.nodes() != self._nodes:
            return False
        self._compared_at = changes
        return True

    def renewals(self) -> Iterator[bool]:
        """They start before the first listing, so that a restart keeps the filter that it finds."""
        try:
            while True:
                with self._lock, suppress(OSError):  # If it expires, that is drift.
                    self._filter.renew()
                    self._report_refused()
                workers.sleep(_RENEW_SECONDS)
                yield False
        finally:
            with self._lock:
                self._filter.close()

    def _report_refused(self) -> None:
        if time.monotonic() < self._next_report:
            return
        refused = self._filter.refused(self._nodes)
        new = [sender for sender in refused if sender not in self._reported][:_MOST_NAMED]
        self._reported = self._reported.intersection(refused).union(new)
        if new:
            self._next_report = time.monotonic() + _SECONDS_BETWEEN_REPORTS
            remedy = "if a node sends from such an address, add it to TunnelSources"
            log.warning("dropped VXLAN packets from %s; %s", ", ".join(map(str, new)), remedy)


def _gateways(subnet: Prefix) -> Iterator[str]:
    """The links that hold the pods' gateway, whatever the CNI config calls them."""
    with Socket() as socket:
        for ifindex, address in links.lasting_addresses(socket):
            link = address in subnet and links.find(socket, ifindex)
            if link and re.fullmatch(r"[\w.:@+-]+", link.name, re.ASCII):  # It goes into a rule.
                yield link.name
