"""`flannel.run`, `follow` and `snapshots` in this process, on real stores."""

import json
import os
import select
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address, ip_network

import pytest

import flannel
from cni import policy_gate
from flannel.clients.kubeconfig import connect
from flannel.policy import switch
from hns.testing import Simulator
from tests.support.calls import SUBNET_ENV
from tests.support.etcd import value
from tests.support.hosts import LAN_ADDRESS, MIXED_NET_CONF
from tests.support.tools import eventually

MAC = "0e:2a:0a:f4:02:00"
NODES = """nodes:
  - {name: n1, publicIP: 192.0.2.11, podCIDR: 10.244.1.0/24}
"""


def descriptors():
    return set(os.listdir("/proc/self/fd"))


@contextmanager
def stopped_cleanly(work):
    """Runs `work(stop)` during the block, and then stops it."""
    threads, opened, stop = set(threading.enumerate()), descriptors(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work, stop)
        try:
            yield
            assert not running.done(), running.result()
        finally:
            stop.set()
        running.result(timeout=1)
    assert set(threading.enumerate()) - threads == set()
    assert len(descriptors()) <= len(opened)


def collect(iterate, store, seen, **options):
    def work(stop):
        for each in iterate(store, stop=stop, **options):
            seen.append(each)

    return work


def kubeconfig(directory, server, user):
    document = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "users": [{"name": "u", "user": user}],
    }
    (directory / "kubeconfig").write_text(json.dumps(document))
    return str(directory / "kubeconfig")


def test_snapshots_are_whole_from_the_first(cluster):
    store, seen = flannel.KubernetesStore(str(cluster.kubeconfig)), []
    with stopped_cleanly(collect(flannel.snapshots, store, seen)):
        eventually(lambda: seen == [{}])
        cluster.add_peer("n2", "10.244.2.0/24", "192.0.2.12", MAC)
        claim = eventually(lambda: seen[-1].get("n2")).ipv4
        cluster.delete_node("n2")
        eventually(lambda: seen[-1] == {})
    assert (claim.vni, claim.mac) == (4096, MAC)
    assert len(seen) == 3


def test_a_refused_token_is_told_and_so_is_the_recovery(cluster, tmp_path):
    document, token, seen = json.loads(cluster.kubeconfig.read_text()), tmp_path / "token", []
    document["users"][0]["user"] = {"tokenFile": str(token)}
    (tmp_path / "kubeconfig").write_text(json.dumps(document))
    token.write_text("wrong")
    store = flannel.KubernetesStore(str(tmp_path / "kubeconfig"))
    with stopped_cleanly(collect(flannel.snapshots, store, seen, on_problem=seen.append)):
        assert "401" in eventually(lambda: seen)[0]
        token.write_text("admin")
        eventually(lambda: seen[1:] == [{}, ""], explain=lambda: seen)


def test_following_etcd_stops(etcd):
    etcd.put("10.244.2.0-24", value("192.0.2.12", MAC))
    store, seen = flannel.EtcdStore([etcd.url]), []
    with stopped_cleanly(collect(flannel.follow, store, seen)):
        ((_, lease),) = eventually(lambda: seen)
    assert lease.ipv4.mac == MAC


def test_stop_ends_the_thread_of_an_iterator_that_nobody_resumes(tmp_path):
    (path := tmp_path / "nodes.yaml").write_text(NODES)
    threads, stop = set(threading.enumerate()), threading.Event()
    leases = flannel.snapshots(flannel.FileStore(path, None, MIXED_NET_CONF), stop=stop)
    assert next(leases)["n1"].ipv4.mac == "0a:76:0a:f4:01:00"
    stop.set()
    eventually(lambda: set(threading.enumerate()) <= threads, 1)


@pytest.mark.parametrize("backend_data", ["", "null", "{", '{"VNI": "x", "VtepMAC": 5}'])
def test_unreadable_backend_data_gives_no_values(backend_data):
    claim = flannel.Claim(backend_data=backend_data)
    assert (claim.vni, claim.mac) == (None, None)


@pytest.mark.parametrize("kind", ["kubernetes", "etcd"])
@pytest.mark.parametrize("hang", ["connect", "handshake", "reply"])
def test_it_stops_while_a_server_hangs(lan, tmp_path, kind, hang):
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        if hang == "connect":  # The kernel ignores a SYN once the backlog is full.
            stack.enter_context(socket.create_connection(server.getsockname()))
        url = f"{'https' if hang == 'handshake' else 'http'}://127.0.0.1:{server.getsockname()[1]}"
        if kind == "etcd":
            store = flannel.EtcdStore([url])
        else:
            store = flannel.KubernetesStore(kubeconfig(tmp_path, url, {"token": "t"}))
        seen, before = [], len(descriptors())
        with stopped_cleanly(collect(flannel.snapshots, store, seen, on_problem=seen.append)):
            eventually(lambda: len(descriptors()) > before)
            time.sleep(0.3)  # Longer than one slice of the wait, which must not count as a failure.
        assert seen == []


def test_it_stops_while_a_credential_plugin_hangs(lan, tmp_path):
    pid = tmp_path / "pid"
    script = f"import os, time; print(os.getpid(), file=open({str(pid)!r}, 'w')); time.sleep(30)"
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "interactiveMode": "Never"}
    plugin |= {"command": sys.executable, "args": ["-c", script]}
    store = flannel.KubernetesStore(kubeconfig(tmp_path, "https://127.0.0.1:1", {"exec": plugin}))
    with stopped_cleanly(collect(flannel.follow, store, [])):
        eventually(lambda: pid.exists() and pid.read_text())
    assert not os.path.exists(f"/proc/{int(pid.read_text())}")


def test_run_sets_up_a_windows_node_through_an_hns_client(cluster, node):
    cluster.add_node("n1", "10.244.1.0/24")
    cluster.add_peer("n2", "10.244.2.0/24", "192.0.2.12", MAC)
    store, client = flannel.KubernetesStore(str(cluster.kubeconfig)), Simulator().client()
    ipam_dir = str(node.directory / "networks")
    options = flannel.Options(
        subnet_file=str(node.subnet_file), ipam_dir=ipam_dir, sweep_interval=0
    )

    def run(stop):
        with node.entered():
            flannel.run(store, "n1", MIXED_NET_CONF, options, stop, hns_client=client)

    with stopped_cleanly(run):
        eventually(node.subnet_file.exists)
    (network,) = client.networks("flannel.4096")
    (route,) = network.policies_of("RemoteSubnetRoute")
    assert route.settings["DestinationPrefix"] == "10.244.2.0/24"
    assert next(flannel.snapshots(store))["n1"].ipv4.public_ip == ip_address("192.0.2.10")
    assert "flannel.4096" not in node.links()


def test_run_stops_while_publishing_hangs(node, tmp_path):
    class Store(flannel.KubernetesStore):
        def watch(self):
            own = flannel.Lease(flannel.Claim(ip_network("10.244.1.0/24")))
            yield flannel.Update({"n1": own}, is_complete=True)

    def run(stop):
        with node.entered():
            options = flannel.Options(subnet_file=str(node.subnet_file), sweep_interval=0)
            flannel.run(store, "n1", MIXED_NET_CONF, options, stop)

    with socket.create_server((LAN_ADDRESS, 0)) as server:
        url = f"http://{LAN_ADDRESS}:{server.getsockname()[1]}"
        store = Store(kubeconfig(tmp_path, url, {"token": "t"}))
        with stopped_cleanly(run):
            assert select.select([server], [], [], 20)[0]


def test_it_stops_when_told_and_can_then_run_again(cluster, node):
    cluster.add_node("n1", "10.244.1.0/24")
    options = flannel.Options(subnet_file=str(node.subnet_file), healthz_port=8081)
    store = flannel.KubernetesStore(str(cluster.kubeconfig))

    def run(net_conf, stop):
        with node.entered():
            flannel.run(store, "n1", net_conf, options, stop)

    with pytest.raises(flannel.SetupError, match=r"net_conf: Backend\.Type"):
        run({}, None)
    for _ in range(2):
        with socket.socket() as prober, stopped_cleanly(lambda stop: run(MIXED_NET_CONF, stop)):
            eventually(node.subnet_file.exists)
            eventually(lambda: "drift" in {each.name for each in threading.enumerate()})
            prober.connect((node.address, 8081))  # It never sends its request.
            eventually(lambda: "probe" in {each.name for each in threading.enumerate()})
        assert node.status()["error"] == "stopped"
        node.subnet_file.unlink()


def test_the_enforcer_stops_while_an_add_waits_for_its_pod(cluster, tmp_path_factory):
    path = tmp_path_factory.mktemp("p") / "subnet.env"  # A socket's path must be short.
    path.write_text(SUBNET_ENV)
    problems, failures, client = [], [], Simulator().client()

    def enforce(stop):
        hooks = (failures.append, problems.append)
        with (
            connect(str(cluster.admin_kubeconfig)) as api,
            switch.enforcing(switch.FLANNELD, api, "n1", str(path), *hooks, client),
        ):
            stop.wait()

    with socket.socket(socket.AF_UNIX) as plugin:
        with stopped_cleanly(enforce):
            eventually(lambda: problems[-1:] == [""])
            threads = threading.active_count()
            plugin.connect(policy_gate.address(str(path)))
            question = {"record": "a", "pod": "x/late", "uid": "", "addresses": ["10.244.1.2"]}
            plugin.sendall(b"\0" + policy_gate.encode(question))
            eventually(lambda: threading.active_count() > threads)
        assert json.loads(plugin.recv(99)) == {"error": "the enforcer is stopping"}
    assert failures == []


def test_every_public_name_is_there():
    assert all(getattr(flannel, name).__name__ == name for name in flannel.__all__)
