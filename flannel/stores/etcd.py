"""Leases in etcd, under upstream's keys. A node is known by its key's last part."""

import logging
import math
import sys
import time
from collections.abc import Collection, Generator, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from cni import text
from cni.config import Address, Field, Prefix
from cni.endpoint import covers
from cni.limits import LARGEST_SETTINGS
from flannel.clients import http
from flannel.clients.deadline import Deadline
from flannel.clients.etcd_client import EtcdClient, decoded, encoded, under
from flannel.clients.retries import ListingPace
from flannel.errors import FatalError, FlannelError
from flannel.inputs.reading import reading
from flannel.model import netconf
from flannel.model.lease import Claim, Lease, Update, claim_for
from flannel.model.netconf import NetConf
from flannel.stores import etcd_format, etcd_key, pool
from flannel.stores.interface import Store
from vxlan.peers import Peer

log = logging.getLogger(__name__)

DEFAULT_ENDPOINTS = ("http://127.0.0.1:4001", "http://127.0.0.1:2379")
DEFAULT_PREFIX = "/coreos.com/network"

_LEASE_SECONDS = 24 * 3600
_MOST_RACES = 20


class _Entry(NamedTuple):
    lease: Lease
    grant: str  # etcd's own lease, which expires the key. A reservation has none.
    revision: str
    created: str


class EtcdStore(Store):
    """Leases as keys in etcd. A node takes its own subnet, and renews it before it expires."""

    def __init__(
        self,
        endpoints: Sequence[str] = DEFAULT_ENDPOINTS,
        *,
        prefix: str = DEFAULT_PREFIX,
        cafile: str | None = None,
        certfile: str | None = None,
        keyfile: str | None = None,
        username: str = "",
        password: str = "",
        renew_margin_minutes: float = 60,
    ) -> None:
        if not 0 < 60 * renew_margin_minutes < _LEASE_SECONDS:
            raise ValueError("renew_margin_minutes must be more than 0 and less than a day")
        self._etcd = EtcdClient(endpoints, cafile, certfile, keyfile, username, password)
        self.config_key = f"{prefix.rstrip('/')}/config"
        self.net_conf_contents = partial(etcd_key.values, self._etcd, self.config_key)
        self._subnets = f"{prefix.rstrip('/')}/subnets/"
        self._margin = 60 * renew_margin_minutes
        self._pace = ListingPace()
        self._own = self._own_created = ""
        self._own_ips: set[Address | None] = set()
        self._next_check = Deadline(math.inf)

    def net_conf(self) -> dict[str, Any]:
        for entry in self._etcd.call("kv/range", {"key": encoded(self.config_key)}).get("kvs", []):
            with reading(self.config_key):
                value = decoded(entry.get("value", ""))
                return text.parse_json(value, self.config_key, LARGEST_SETTINGS)
        raise FlannelError(f"waiting for etcd to have the key {self.config_key}")

    def acquire(
        self,
        public_ips: Collection[Address],
        previous: Collection[Prefix] = (),
        other_ips: Collection[Address] = (),
    ) -> str:
        """Find or take this node's lease, given its address in each family. Returns its name.

        It prefers the `previous` subnets, even if their lease names one of the host's `other_ips`.
        From then on `watch` renews the lease, and raises FatalError if it is deleted.
        """
        document = Field(self.net_conf())
        addresses: dict[int, Address] = {each.version: each for each in public_ips}
        with reading(self.config_key):
            configs = netconf.parse(document, windows=sys.platform == "win32")
            configs = [each for each in configs if each.network.version in addresses]
            pools = {each: pool.parse(document, each.network) for each in configs}
        if not pools:
            raise ValueError("public_ips has no address of a family that the network has")
        for _ in range(_MOST_RACES):
            entries, revision = self._list()
            name = self._adopt(entries, pools, addresses)
            for claim in [each.lease.claim(min(addresses)) for each in entries.values()]:
                ip = claim.public_ip
                if not name and ip and ip in other_ips and claim.subnet in previous:
                    name = self._adopt(entries, pools, {ip.version: ip})
            if name := name or self._take(entries, revision, pools, addresses, previous):
                self._own, self._own_created, self._next_check = name, "", Deadline(0)
                self._own_ips = {*public_ips, *other_ips}
                return name
        raise FlannelError("other nodes keep taking subnets first")

    def watch(self) -> Iterator[Update]:
        self._pace.wait()
        entries, revision = self._list()
        self._pace.note_listing()
        self._require_own(entries.get(self._own))
        yield Update({name: entry.lease for name, entry in entries.items()}, is_complete=True)
        while revision:  # Once etcd no longer has it, only a new listing will do.
            self._renew_if_due()
            began = time.monotonic()
            revision = yield from self._changes_after(revision)
            is_hasty = time.monotonic() - began < min(1, http.QUIET_SECONDS)
            if revision and is_hasty and not self._next_check.has_passed():
                raise FlannelError("etcd ended the watch as soon as it began")

    def publish(self, node: str, lease: Lease) -> None:
        key = {"key": encoded(self._subnets + node)}
        put = key | {"value": encoded(etcd_format.render(lease)), "ignore_lease": True}
        is_same_key = {"target": "CREATE", "result": "EQUAL", "create_revision": self._own_created}
        compare = [key | is_same_key] if node == self._own and self._own_created else []
        transaction = {"compare": compare, "success": [{"request_put": put}]}
        if not self._etcd.call("kv/txn", transaction).get("succeeded"):
            raise FlannelError(f"the lease {node} is no longer this node's")
        self._own_ips = {lease.ipv4.public_ip, lease.ipv6.public_ip} - {None}

    def _adopt(
        self, entries: dict[str, _Entry], pools: dict[NetConf, pool.Pool], ips: dict[int, Address]
    ) -> str:
        for name, entry in list(entries.items()):
            first = next(iter(pools)).network.version
            if entry.lease.claim(first).public_ip != ips[first]:
                continue
            held = [
                (each, entry.lease.claim(each.network.version).subnet) for each in pools.values()
            ]
            if all(each.offers(subnet) for each, subnet in held):
                return name
            if not entry.grant:  # A reservation is an operator's, and may lie outside the pool.
                if all(subnet and covers(each.network, subnet) for each, subnet in held):
                    return name
                raise FlannelError(f"this node's reservation {name} does not fit {self.config_key}")
            log.warning("giving up the lease %s, which no longer fits the config", name)
            self._etcd.call("kv/deleterange", {"key": encoded(self._subnets + name)})
            del entries[name]
        return ""

    def _take(
        self,
        entries: dict[str, _Entry],
        revision: int,
        pools: dict[NetConf, pool.Pool],
        ips: dict[int, Address],
        previous: Collection[Prefix],
    ) -> str:
        claims = {4: Claim(), 6: Claim()}
        for config, subnets in pools.items():
            version = config.network.version
            taken = [s for entry in entries.values() if (s := entry.lease.claim(version).subnet)]
            earlier = next((each for each in previous if each.version == version), None)
            claims[version] = claim_for(
                Peer(subnets.choose(taken, earlier), ips[version], b""), config
            )
        # No data yet: a VTEP's MAC follows, and until then peers skip the lease.
        lease = Lease(claims[4], claims[6], config.backend)
        name, grant = etcd_format.name_of(lease), self._grant()
        put = {"key": encoded(self._subnets + name), "value": encoded(etcd_format.render(lease))}
        # Not just this key: a dual-stack key could differ, and still share one of the subnets.
        none_is_new = {"target": "CREATE", "result": "LESS", "create_revision": revision + 1}
        if self._put_if(under(self._subnets) | none_is_new, put, grant):
            log.info("took the lease %s", name)
            return name
        return ""

    def _renew_if_due(self) -> None:
        while self._next_check.has_passed():
            self._check_expiry()

    def _check_expiry(self) -> None:
        key = {"key": encoded(self._subnets + self._own)}
        found = self._etcd.call("kv/range", key).get("kvs", [])
        self._require_own(self._entry(found[0])[1] if found else None)
        entry, left = self._entry(found[0])[1], math.inf
        if entry.grant:
            left = int(self._etcd.call("lease/timetolive", {"ID": entry.grant}).get("TTL", 0))
        if left <= self._margin:
            unchanged = {"target": "MOD", "result": "EQUAL", "mod_revision": entry.revision}
            if not self._put_if(key | unchanged, key | {"ignore_value": True}, self._grant()):
                return
            log.info("renewed the lease %s", self._own)
            left = _LEASE_SECONDS
        self._next_check = Deadline(left - self._margin)

    def _changes_after(self, revision: int) -> Generator[Update, None, int]:
        """Returns the revision to go on from, or zero if there is none."""
        quiet = max(min(http.QUIET_SECONDS, self._next_check.seconds_left()), 0.1)
        for reply in self._etcd.watch(
            under(self._subnets) | {"start_revision": revision + 1}, quiet
        ):
            # Restored from a snapshot, etcd is behind us, and would say nothing until it caught up.
            is_behind = reply.get("created") and int(reply["header"]["revision"]) < revision
            if is_behind or int(reply.get("compact_revision", 0)):
                return 0
            leases: dict[str, Lease | None] = {}
            for event in reply.get("events", []):
                name, entry = self._entry(event["kv"])
                revision = int(entry.revision)
                leases[name] = None if event.get("type") == "DELETE" else entry.lease
                if name == self._own:
                    self._require_own(entry if leases[name] else None)
                    self._next_check = Deadline(0)  # Someone may have changed its expiry.
            yield Update(leases)
            if self._next_check.has_passed():
                break
        return revision

    def _list(self) -> tuple[dict[str, _Entry], int]:
        oldest_first = {"sort_target": "CREATE", "sort_order": "ASCEND"}
        reply = self._etcd.call("kv/range", under(self._subnets) | oldest_first)
        if "header" not in reply:
            raise FlannelError("the reply to a listing is not etcd's")
        return dict(map(self._entry, reply.get("kvs", []))), int(reply["header"]["revision"])

    def _entry(self, pair: dict[str, str]) -> tuple[str, _Entry]:
        name = decoded(pair["key"]).decode(errors="replace").removeprefix(self._subnets)
        lease = etcd_format.parse(name, decoded(pair.get("value", "")))
        return name, _Entry(
            lease,
            pair.get("lease", "").lstrip("0"),
            pair["mod_revision"],
            pair.get("create_revision", ""),
        )

    def _grant(self) -> str:
        return str(self._etcd.call("lease/grant", {"TTL": _LEASE_SECONDS})["ID"])

    def _put_if(self, condition: dict[str, Any], put: dict[str, Any], grant: str) -> bool:
        transaction = {"compare": [condition], "success": [{"request_put": put | {"lease": grant}}]}
        if self._etcd.call("kv/txn", transaction).get("succeeded"):
            return True
        self._etcd.call("lease/revoke", {"ID": grant})
        return False

    def _require_own(self, entry: _Entry | None) -> None:
        if not self._own:
            return
        if entry is None:
            raise FatalError(f"this node's lease {self._own} has been deleted or has expired")
        # A key that was made again while this node was out of touch may be another node's.
        holder = entry.lease.ipv4.public_ip or entry.lease.ipv6.public_ip
        if entry.created != self._own_created and holder not in self._own_ips:
            raise FatalError(f"this node's lease {self._own} has passed to the node at {holder}")
        self._own_created = entry.created
