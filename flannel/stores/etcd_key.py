"""Following one key in etcd."""

from collections.abc import Iterator

from flannel.clients import http
from flannel.clients.etcd_client import EtcdClient, decoded, encoded


def values(etcd: EtcdClient, name: str) -> Iterator[bytes]:
    """The key's value, and then each new one. It ends when the watch does."""
    key = {"key": encoded(name)}
    found = etcd.call("kv/range", key)
    yield from (decoded(each.get("value", "")) for each in found.get("kvs", []))
    since = {"start_revision": int(found.get("header", {}).get("revision", 0)) + 1}
    for reply in etcd.watch(key | since, http.QUIET_SECONDS):
        if reply.get("canceled"):
            return
        for event in reply.get("events", []):
            if event.get("type") != "DELETE":
                yield decoded(event["kv"].get("value", ""))
