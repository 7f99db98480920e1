"""NetworkPolicy on Linux: one nftables table, written by difference and repaired."""

import logging
import os
import re
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from cni import files
from cni.config import Address, Prefix
from cni.endpoint import LinuxLink
from flannel.errors import SetupError
from flannel.policy import linux_plan, linux_rules
from flannel.policy.linux_plan import Plan
from flannel.policy.linux_ports import OpenPorts
from flannel.policy.model import Wanted
from vxlan import links
from vxlan.firewall.executables import find_nft
from vxlan.firewall.nftables import Chain, Set, Table
from vxlan.firewall.nftables_elements import ElementWriter, outside_changes
from vxlan.firewall.nftables_state import Element, Snapshot
from vxlan.netlink import Socket

log = logging.getLogger(__name__)


class _Audit:
    """A look that is due after another's write to any table. It takes at most `share` of a core."""

    def __init__(self, share: float) -> None:
        self.changes = 0  # What `outside_changes` returns, unless another program has written.
        self._share, self._next = share, 0.0

    def passes(self, is_intact: Callable[[], bool]) -> bool:
        if time.monotonic() < self._next or (now := outside_changes()) == self.changes:
            return True
        began = time.thread_time()
        result, self.changes = is_intact(), now
        self._next = time.monotonic() + (time.thread_time() - began) / self._share
        return result


class LinuxEnforcer:
    """Keeps the table. No step between two states allows what neither state allows."""

    def __init__(self) -> None:
        self._table, self._writer = Table(linux_rules.TABLE), ElementWriter(linux_rules.TABLE)
        self._held: Plan | None = None  # None if the table must be written whole.
        self._rules: dict[str, list[bytes]] = {}  # As the kernel had them after our write.
        self._hooks: Snapshot | None = None
        self._bridges: set[str] = set()
        self._ports = OpenPorts()
        self._subnets: Sequence[Prefix] = ()
        self._rules_audit, self._groups_audit = _Audit(share=0.05), _Audit(share=0.005)

    def check(self) -> None:
        find_nft()
        for name in (
            ("iptables", "ip6tables") if os.path.exists("/proc/sys/net/ipv6") else ("iptables",)
        ):
            value = files.read(f"/proc/sys/net/bridge/bridge-nf-call-{name}")
            if value is None or value.strip() == b"0":
                remedy = f"sysctl -w net.bridge.bridge-nf-call-{name}=1"
                raise SetupError(
                    "NetworkPolicy needs br_netfilter, or pods on one bridge would not be "
                    f"filtered; run `{'modprobe br_netfilter' if value is None else remedy}`"
                )

    def apply(self, wanted: Wanted) -> None:
        self._apply_by_address(wanted)
        if self._ports.apply(wanted):
            self._count_own_write()

    def admit(self, wanted: Wanted, addresses: Collection[int]) -> bool:
        self.check()
        self._bridges = self._bridges or _bridges(wanted.subnets)
        is_suspect = outside_changes() != self._rules_audit.changes
        if self._held and is_suspect and self._table.snapshot(self._held.shared) != self._hooks:
            self._held = None  # The audit would find it too, but only after the pod has started.
        self._apply_by_address(wanted)  # The pod has no port yet.
        return True

    def audit(self) -> None:
        self._bridges = _bridges(self._subnets) or self._bridges
        self._ports.is_due = True
        if (held := self._held) and not (
            self._rules_audit.passes(lambda: self._has_rules(held))
            and self._groups_audit.passes(lambda: self._has_elements(held, held.groups))
        ):
            log.warning("the NetworkPolicy table was changed by another program; repairing it")
            self._held = None

    def has_link_moved(self) -> bool:
        return False

    def remove(self) -> None:
        self._held = None
        self._ports.remove()
        if self._table.exists():
            self._table.run([f"delete table inet {self._table.name}"])

    def close(self) -> None:
        self._writer.__exit__()

    def _apply_by_address(self, wanted: Wanted) -> None:
        if wanted.subnets != self._subnets:
            self._subnets, self._bridges = wanted.subnets, _bridges(wanted.subnets)
        plan = linux_plan.make(wanted, {LinuxLink().bridge, *self._bridges})
        held, self._held = self._held, None
        if held and held.shared == plan.shared:
            try:
                self._change(held, plan)
            except OSError as error:
                log.warning("writing the NetworkPolicy table again: %s", error)
                self._write_whole(plan)
        else:
            self._write_whole(plan)
        self._held = plan

    def _change(self, held: Plan, plan: Plan) -> None:
        """Make the new chains and sets, switch over in one transaction, and remove the old."""
        chains = {name: plan.chains[name] for name in plan.chains.keys() - held.chains.keys()}
        sets = {
            name: linux_rules.group_set(plan.groups[name][0])
            for name in plan.groups.keys() - held.groups.keys()
        }
        if chains or sets:
            self._table.run(self._table.definitions(chains, sets))
            self._count_own_write()
            self._remember(chains)
        add, delete = {}, {}
        for name, new in plan.lookups.items():
            if new != (old := held.lookups[name]):
                add[name], delete[name] = list(new - old), [Element(e.key) for e in old - new]
        for name, (version, members) in plan.groups.items():
            if members is not (before := held.groups.get(name, (version, frozenset()))[1]):
                add[name] = linux_plan.members_of(version, members - before)
                delete[name] = linux_plan.members_of(version, before - members)
        if any(add.values()) or any(delete.values()):
            self._writer.change(delete=delete, add=add)
        stale = held.chains.keys() - plan.chains.keys()
        if commands := self._deletions(stale, held.groups.keys() - plan.groups.keys()):
            self._table.run(commands)
            self._count_own_write()
            self._rules = {name: rules for name, rules in self._rules.items() if name not in stale}

    def _write_whole(self, plan: Plan) -> None:
        chains, table = plan.shared | plan.chains, self._table
        sets = linux_rules.shared_sets(plan.versions)
        sets |= {name: linux_rules.group_set(version) for name, (version, _) in plan.groups.items()}
        sets = {
            name: Set(each.definition, [*map(linux_plan.spelled, plan.elements(name))])
            for name, each in sets.items()
        }
        stale_sets = table.set_names() - sets.keys()
        stale = self._deletions(table.chain_names() - chains.keys(), stale_sets)
        self._rules_audit.changes = self._groups_audit.changes = outside_changes() + 1
        try:
            # In place, so that the hooks stay registered throughout.
            table.write(chains, sets, then=stale)
        except OSError:  # Such as for a set of our name and of another type.
            afresh = [f"{verb} table inet {table.name}" for verb in ("add", "delete")]
            table.run([*afresh, *table.definitions(chains, sets)])
        self._rules, self._hooks = {}, table.snapshot(plan.shared)
        self._remember(chains)

    def _deletions(self, chains: Collection[str], sets: Collection[str]) -> list[str]:
        doomed = (f"delete set inet {self._table.name} {name}" for name in sets)
        return [*self._table.deletions(chains), *doomed]

    def _remember(self, chains: Mapping[str, Chain]) -> None:
        found = self._table.raw_rules() if chains else {}
        for name, chain in chains.items():
            if len(found.get(name, ())) != len(chain.rules):
                raise OSError(f"the nftables chain {name} changed as soon as it was written")
            self._rules[name] = found[name]

    def _count_own_write(self) -> None:
        """One by `nft`, which `outside_changes` cannot tell from another program's."""
        self._rules_audit.changes += 1
        self._groups_audit.changes += 1

    def _has_rules(self, held: Plan) -> bool:
        return (
            self._ports.is_intact()
            and self._table.snapshot(held.shared) == self._hooks
            and self._table.chain_names() == self._rules.keys()
            and self._table.raw_rules() == self._rules
            and self._has_elements(held, held.lookups)
        )

    def _has_elements(self, held: Plan, names: Collection[str]) -> bool:
        return all(set(self._table.elements(name)) == set(held.elements(name)) for name in names)


def _bridges(subnets: Sequence[Prefix]) -> set[str]:
    """The links that hold the pods' gateway, whichever link and address the CNI config names."""

    def is_gateway(ip: Address) -> bool:
        return any(ip in each and ip != each[0] for each in subnets)  # The VTEP has the first.

    with Socket() as socket:
        held = [ifindex for ifindex, ip in links.lasting_addresses(socket) if is_gateway(ip)]
        found = filter(None, (links.find(socket, ifindex) for ifindex in held))
        # The name goes into a rule.
        return {link.name for link in found if re.fullmatch(r"[\w.:@+-]+", link.name, re.ASCII)}
