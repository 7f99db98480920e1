"""A Linux node's masquerade and forward rules, for one address family."""

import logging
from contextlib import suppress
from typing import NamedTuple

from cni.config import Prefix
from flannel.netconf import NetConf
from flannel.options import Options
from vxlan import iptables, nat
from vxlan.nat import NODE_TABLE
from vxlan.nftables import Chain

log = logging.getLogger(__name__)

_UNNAMED_CHAIN = "postrouting"  # A node that was upgraded in place may have this one.


class Policy(NamedTuple):
    masquerades: bool
    randomises_ports: bool
    forwards: bool


class Rules:
    def __init__(self, config: NetConf, options: Options) -> None:
        self._network = config.network
        self._policy = Policy(
            options.ip_masq,
            not options.ip_masq_fully_random_disable,
            options.iptables_forward_rules,
        )
        self._written: dict[str, Chain] | None = None
        self._is_suspect = True

    def ensure(self, subnet: Prefix) -> int:
        """Returns the number of writes. Asks the kernel only after `have_drifted` has said so."""
        chains = self._chains(subnet)
        if chains == self._written and not self._is_suspect:
            return 0
        self._is_suspect, writes = False, 0
        try:
            if chains and not (chains == self._written and NODE_TABLE.holds(chains)):
                NODE_TABLE.write(chains)
                log.info("wrote the nftables chains %s", ", ".join(chains))
                writes += 1
            ours = {*nat.node_chain_names(self._network), _UNNAMED_CHAIN}
            NODE_TABLE.delete(NODE_TABLE.chain_names() & (ours - set(chains)))
            self._written = chains
            if commands := self._iptables_commands():
                iptables.run(commands)
                log.info("wrote FLANNEL-FWD, since iptables' FORWARD policy is DROP")
        except OSError:
            self._is_suspect = True
            raise
        return writes + len(commands)

    def have_drifted(self) -> bool:
        chains, is_whole = self._written, False
        with suppress(OSError):  # The pass will meet it too, and report it.
            is_whole = chains is None or (
                NODE_TABLE.holds(chains) and not self._iptables_commands()
            )
        if not is_whole:
            self._is_suspect = True
        return not is_whole

    def _chains(self, subnet: Prefix) -> dict[str, Chain]:
        policy, chains = self._policy, {}
        masquerade, forward = nat.node_chain_names(self._network)
        if policy.masquerades:
            chains[masquerade] = nat.masquerading(self._network, subnet, policy.randomises_ports)
        if policy.forwards:
            chains[forward] = nat.forwarding(self._network)
        return chains

    def _iptables_commands(self) -> list[list[str]]:
        return iptables.missing(self._network) if self._policy.forwards else []
