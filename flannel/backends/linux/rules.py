"""A Linux node's masquerade and forward rules, for one address family.

They are in upstream's iptables chains, because an operator's ACCEPT ends only the table that it is
in. They are in our nftables table if the config asks for that, or if iptables cannot hold them.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from itertools import product
from typing import NamedTuple

from cni import subnet_env
from cni.config import Prefix
from cni.errors import CniError
from flannel.model.netconf import NetConf
from flannel.model.options import Options
from vxlan import exclusion
from vxlan.firewall import flannel_chains, iptables, nat
from vxlan.firewall.executables import is_legacy_table_loaded
from vxlan.firewall.flannel_chains import FWD, POSTRTG, SharedChain
from vxlan.firewall.iptables import System
from vxlan.firewall.nat import NODE_TABLE
from vxlan.firewall.nftables import Chain
from vxlan.firewall.nftables_elements import outside_changes
from vxlan.firewall.nftables_state import Snapshot

log = logging.getLogger(__name__)

_TURN_ATTEMPTS, _TURN_PAUSE = 500, 0.02


class Write(NamedTuple):
    report: str
    run: Callable[[], None]


class Rules:
    """Keeps one network's rules in the right place, and out of every other."""

    def __init__(self, config: NetConf, options: Options) -> None:
        self._config, self._options, self._network = config, options, config.network
        earlier = [each for each in previous_lease(options).networks if each != config.network]
        self._earlier = [each for each in earlier if each.version == config.network.version]
        self._refusals: set[tuple[str, str]] = set()
        self._last_in_nftables: tuple[dict[str, Chain], Snapshot] | None = None
        self._subnet: Prefix | None = None
        self._is_suspect = True
        self._compared: object = None  # What the last comparison that found no fault depended on.

    def reconfigure(self, config: NetConf) -> None:
        self._config, self._is_suspect = config, True

    def ensure(self, subnet: Prefix) -> int:
        """Returns the number of writes. Asks the kernel only after `have_drifted` has said so."""
        if subnet == self._subnet and not self._is_suspect:
            return 0
        self._subnet, self._is_suspect, writes = subnet, False, 0
        try:
            with _turn():
                for write in self._writes(subnet):
                    log.info("%s", write.report)
                    write.run()
                    writes += 1
        except OSError:
            self._is_suspect = True
            raise
        self._earlier = []  # From now on, such rules would be another daemon's.
        return writes

    def have_drifted(self) -> bool:
        subnet, is_whole = self._subnet, False
        with suppress(OSError):  # The pass will meet it too, and report it.
            is_whole = subnet is None or self._is_whole(subnet)
        if not is_whole:
            self._is_suspect = True
        return not is_whole

    def _is_whole(self, subnet: Prefix) -> bool:
        basis, version = (outside_changes(), subnet, self._config), self._network.version
        # The legacy system does not count its changes.
        has_legacy = any(is_legacy_table_loaded(version, each.table) for each in (POSTRTG, FWD))
        if (has_legacy or basis != self._compared) and any(self._writes(subnet)):
            return False
        self._compared = basis
        return True

    @cached_property
    def _systems(self) -> list[System]:
        return iptables.systems(self._network.version)

    def _writes(self, subnet: Prefix) -> Iterator[Write]:
        """Each is worked out after the one before has run. Removals come last, to leave no gap."""
        options, network, ours = self._options, self._network, [self._network, *self._earlier]
        is_random = not options.ip_masq_fully_random_disable
        masquerade, forward, exceptions = nat.node_chain_names(network)
        in_iptables: dict[SharedChain, list[System]] = {POSTRTG: [], FWD: []}
        in_nftables: dict[str, Chain] = {}
        every, home = [system.afresh() for system in self._systems], None
        if not self._config.prefers_nftables:
            home = flannel_chains.system_in_use(every)

        def place(chain: SharedChain, rules: list[str], systems: list[System]) -> Iterator[Write]:
            for system in systems:
                if self._can_hold(chain, system) and not chain.holds(system, network, rules):
                    write = partial(self._write_iptables, chain, system, ours, rules)
                    yield Write(f"writing {chain.name} in {system.name}", write)
            in_iptables[chain] = [each for each in systems if self._can_hold(chain, each)]

        if options.ip_masq:
            rules = flannel_chains.masquerading(network, subnet, is_random)
            yield from place(POSTRTG, rules, [home] if home else [])
            if home not in in_iptables[POSTRTG]:
                in_nftables[masquerade] = nat.masquerading(network, subnet, is_random)
        if options.iptables_forward_rules:
            # A packet must pass every table, so an accept elsewhere does not undo a DROP policy.
            systems = [s for s in every if s is home or flannel_chains.drops_by_default(s)]
            yield from place(FWD, flannel_chains.forwarding(network), systems)
            if home not in in_iptables[FWD]:
                in_nftables[forward] = nat.forwarding(network)
        if spared := self._config.nat_exceptions:  # Even without --ip-masq: pods have their own.
            in_nftables[exceptions] = nat.sparing(network, subnet, spared)
        if in_nftables and self._last_in_nftables != _beside_snapshot(in_nftables):
            report = f"writing the nftables chains {', '.join(in_nftables)}"
            yield Write(report, partial(self._write_nftables, in_nftables))
        for chain, kept in in_iptables.items():
            yield from _iptables_removals(chain, [s for s in every if s not in kept], ours)
        yield from _nftables_removals(ours, keep=set(in_nftables))

    def _can_hold(self, chain: SharedChain, system: System) -> bool:
        return (chain.name, system.name) not in self._refusals and chain.is_usable(system)

    def _write_iptables(
        self, chain: SharedChain, system: System, networks: list[Prefix], rules: list[str]
    ) -> None:
        try:
            chain.write(system, networks, rules)
        except iptables.Refused as error:  # Such as from a kernel without iptables' extensions.
            log.warning("%s; using nftables in place of %s", error.strerror, chain.name)
            self._refusals.add((chain.name, system.name))

    def _write_nftables(self, chains: dict[str, Chain]) -> None:
        NODE_TABLE.write(chains)
        self._last_in_nftables = _beside_snapshot(chains)


def masquerades(network: Prefix, subnet: Prefix) -> bool:
    """Whether this subnet's masquerade rules are in force, in any of their places."""
    name, *_ = nat.node_chain_names(network)
    systems = [each for each in iptables.systems(network.version) if POSTRTG.is_usable(each)]
    for is_random in (True, False):
        rules = flannel_chains.masquerading(network, subnet, is_random)
        if any(POSTRTG.holds(system, network, rules) for system in systems):
            return True
    wanted = [nat.masquerading(network, subnet, is_random) for is_random in (True, False)]
    held = NODE_TABLE.snapshot([name])
    if not held.is_active or name not in held.chains:
        return False
    found = held.chains[name].hook, NODE_TABLE.listed_rules(name)
    return any(found == (chain.place, chain.rules) for chain in wanted)


def remove(network: Prefix) -> None:
    """Remove this network's rules from all of their places."""
    systems = iptables.systems(network.version)
    with _turn():
        for chain, system in product((POSTRTG, FWD), systems):
            if chain.has_rules_of(system, [network]) or chain.is_empty(system):
                chain.remove(system, [network])
        for write in _nftables_removals([network], keep=set()):
            write.run()


def previous_lease(options: Options) -> subnet_env.SubnetEnv:
    """What the last daemon, ours or Go's, left in subnet.env."""
    try:
        return subnet_env.load(options.subnet_file)
    except (OSError, CniError):
        return subnet_env.SubnetEnv([], [], 0, ip_masq=False)


def _beside_snapshot(chains: dict[str, Chain]) -> tuple[dict[str, Chain], Snapshot]:
    return chains, NODE_TABLE.snapshot(chains)


def _iptables_removals(
    chain: SharedChain, systems: list[System], networks: list[Prefix]
) -> Iterator[Write]:
    for system in systems:
        if chain.has_rules_of(system, networks):
            report = f"removing the rules in {system.name}'s {chain.name}"
            yield Write(report, partial(chain.remove, system, networks))


def _nftables_removals(networks: list[Prefix], keep: set[str]) -> Iterator[Write]:
    names = {name for network in networks for name in nat.node_chain_names(network)}
    if stale := sorted(NODE_TABLE.chain_names() & (names - keep)):
        yield Write(f"removing the nftables chains {', '.join(stale)}", partial(_delete, stale))


def _delete(chain_names: list[str]) -> None:
    NODE_TABLE.delete(chain_names)
    NODE_TABLE.drop_if_empty()


@contextmanager
def _turn() -> Iterator[None]:
    """Keep other networks' daemons from writing a chain between our reading it and writing it."""
    with ExitStack() as held:
        # A stopped daemon must not hold up the rest, and what a clash loses is repaired.
        for _ in range(_TURN_ATTEMPTS):
            with suppress(BlockingIOError):
                held.enter_context(exclusion.held("node-rules"))
                break
            time.sleep(_TURN_PAUSE)
        yield
