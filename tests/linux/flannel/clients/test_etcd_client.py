"""etcd's tokens and gateway, and renewal while the clock is changed."""

import time
from contextlib import ExitStack
from ipaddress import ip_address
from types import SimpleNamespace

import httpx2
import pytest

import flannel
from flannel.clients import deadline, http
from flannel.clients.etcd_client import EtcdClient
from tests.support.etcd import Etcd, value
from tests.support.hosts import MIXED_NET_CONF


@pytest.mark.parametrize(
    ("status", "message", "is_stale"),
    [
        (401, "etcdserver: invalid auth token", True),
        (400, "etcdserver: revision of auth store is old", True),
        (500, "auth: revision in header is old", True),
        (400, "etcdserver: user name is empty", True),
        (403, "etcdserver: permission denied", False),
    ],
)
def test_it_logs_in_again_when_that_can_help(monkeypatch, status, message, is_stale):
    tokens = iter(["old", "new"])

    def answer(request):
        if request.url.path.endswith("authenticate"):
            return httpx2.Response(200, json={"token": next(tokens)})
        if request.headers["Authorization"] == "old" and b"second" in request.content:
            return httpx2.Response(status, json={"error": message, "message": message})
        return httpx2.Response(200, json={"used": request.headers["Authorization"]})

    transport = httpx2.MockTransport(answer)
    monkeypatch.setattr(http, "client", lambda *_: httpx2.Client(transport=transport))
    client = EtcdClient(["127.0.0.1:1"], None, None, None, "user", "password")
    assert client.call("kv/range", {"key": "first"}) == {"used": "old"}
    if is_stale:
        assert client.call("kv/range", {"key": "second"}) == {"used": "new"}
    else:
        with pytest.raises(flannel.FlannelError, match=message):
            client.call("kv/range", {"key": "second"})


def test_with_the_gateway_off_the_remedy_is_named(lan, tmp_path):
    with ExitStack() as cleanup:
        etcd = Etcd(tmp_path, cleanup, "--enable-grpc-gateway=false")
        etcd.configure(MIXED_NET_CONF)
        with pytest.raises(flannel.FlannelError, match="start etcd with --enable-grpc-gateway"):
            flannel.EtcdStore([etcd.url]).net_conf()


@pytest.mark.parametrize(
    ("seconds", "wall_step"), [(3602, -86400), (3700, 200)], ids=["set back", "after a sleep"]
)
def test_the_lease_is_renewed_in_time_whatever_the_clock_does(
    etcd, monkeypatch, seconds, wall_step
):
    monkeypatch.setattr(http, "QUIET_SECONDS", 0.2)
    clock = SimpleNamespace(time=time.time, monotonic=time.monotonic)
    monkeypatch.setattr(deadline, "time", clock)
    etcd.configure(MIXED_NET_CONF)
    etcd.put("10.244.1.0-24", value("192.0.2.11"), seconds=seconds)
    store = flannel.EtcdStore([etcd.url])
    name, watch = store.acquire([ip_address("192.0.2.11")]), store.watch()
    next(watch), next(watch)
    assert etcd.seconds_left(name) <= seconds
    clock.time = lambda: time.time() + wall_step
    store._margin += max(wall_step, 0)  # etcd did not sleep, so its lease is as much older.
    assert any(next(watch).leases for _ in range(25))
    assert etcd.seconds_left(name) > 86000
