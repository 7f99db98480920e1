"""What others have put on a node outlasts the daemon, pods that come and go, and uninstall."""

import json
import random
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

import flannel
from cni import saved_config
from cni.ipam import store
from flannel.backends.underlay import Locator
from flannel.clients.follower import Follower
from flannel.daemon import loop
from flannel.daemon.family import Family
from flannel.daemon.health import Health
from flannel.daemon.reconcile import Reconciler
from flannel.model import settings
from flannel.stores.file import FileStore
from flannel.tools.install import removal
from flannel.tools.install.ledger import Ledger
from hns.testing import host
from tests.support import calls, nodes
from tests.support.hosts import MIXED_NET_CONF
from tests.support.systemd import UnbootedHost
from tests.support.tools import eventually

SEEDS = (1, 2)
BACKENDS = {
    "vxlan": MIXED_NET_CONF["Backend"],
    "direct": MIXED_NET_CONF["Backend"] | {"DirectRouting": True},
    "host-gw": {"Type": "host-gw"},
}
BY_HAND = b"by-hand\r\neth0"


def listing(own, peers, mac=None):
    listed = [{"name": "n1", "podCIDR": "10.244.1.0/24", "publicIP": own, "vtepMAC": mac or ""}]
    for n in peers:
        address = f"192.0.2.{20 + n}"
        listed.append({"name": f"n{n}", "podCIDR": f"10.244.{n}.0/24", "publicIP": address})
    return json.dumps({"nodes": listed})


def some(chance, things):
    """At least half of them."""
    return chance.sample(things, chance.randint((len(things) + 1) // 2, len(things)))


class Planted:
    """Commands that made something, each with a listing and the lines that it added to it."""

    def __init__(self, node):
        self._node, self._lines = node, {}

    def plant(self, things):
        for command, listing in things:
            before = self._read(listing)
            self._node.run(["sh", "-ec", command])
            added = self._read(listing) - before
            assert added, command
            self._lines.setdefault(listing, set()).update(added)

    def missing(self):
        return {
            line for listing, lines in self._lines.items() for line in lines - self._read(listing)
        }

    def _read(self, listing):
        text = self._node.run(["sh", "-c", listing], check=False).stdout.decode()
        return {line.replace("linkdown", "").strip() for line in text.splitlines()}


ROUTES, ADDRESSES = "ip route show table all", "ip -o -4 addr | cut -d' ' -f2-7"
IPTABLES, NFT = "iptables -S; iptables -t nat -S", "nft list table ip theirs"


def on_the_host(chance):
    a, b, c, d = chance.sample(range(100, 250), 4)
    return [
        (f"ip route add 10.244.{a}.0/24 via 192.0.2.1 proto static", ROUTES),
        (f"ip route add 10.244.{b}.0/24 via 192.0.2.99", ROUTES),
        (f"ip route add blackhole 10.244.{c}.0/24", ROUTES),
        (f"ip route add 10.244.2.0/24 via 192.0.2.1 metric {a}", ROUTES),
        (f"ip route add 10.244.3.0/24 via 192.0.2.1 table {b}", ROUTES),
        ("ip route add 10.244.0.0/16 via 192.0.2.1 proto bird", ROUTES),
        (f"ip addr add 192.0.2.{a}/24 dev eth0", ADDRESSES),
        (f"ip link add br-vm up type bridge; ip addr add 10.244.{d}.1/24 dev br-vm", ADDRESSES),
        (f"iptables -t nat -I POSTROUTING -s 10.244.0.0/16 -d 172.16.{a}.0/24 -j ACCEPT", IPTABLES),
        (f"iptables -t nat -A POSTROUTING -s 10.244.{b}.0/24 -j MASQUERADE", IPTABLES),
        ("iptables -A FORWARD -s 10.244.0.0/16 -j ACCEPT", IPTABLES),
        ("iptables -N FLANNEL-AUDIT; iptables -A FLANNEL-AUDIT -j RETURN", IPTABLES),
        (
            "nft 'add table ip theirs; add chain ip theirs postrtg "
            "{ type nat hook postrouting priority 90; }; "
            f"add rule ip theirs postrtg ip saddr 10.244.1.{c} masquerade'",
            NFT,
        ),
    ]


def on_our_links(chance, bridge, vtep):
    a, b = chance.sample(range(100, 250), 2)
    things = [
        (f"ip addr add 172.30.{a}.1/24 dev {bridge}", ADDRESSES),
        (f"ip route add 172.29.{a}.0/24 via 10.244.1.{b} dev {bridge}", ROUTES),
        (
            f"ip link add vethvm master {bridge} up type veth peer vm",
            "bridge link | cut -d' ' -f2,6-7",
        ),
    ]
    if vtep:
        things += [
            (f"ip addr add 172.31.9.{a}/32 dev {vtep}", ADDRESSES),
            (f"ip route add 172.28.{b}.0/24 dev {vtep}", ROUTES),
            (
                f"ip neigh add 172.28.0.{a} lladdr 02:00:00:00:00:99 dev {vtep}",
                "ip neigh show nud permanent",
            ),
            (
                f"bridge fdb append 00:00:00:00:00:00 dev {vtep} dst 192.0.2.{b}",
                f"bridge fdb show dev {vtep}",
            ),
        ]
    return things


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("backend", BACKENDS)
def test_on_linux(make_host, tmp_path, backend, seed):
    chance, node = random.Random(f"{backend} {seed}"), make_host("n1", 11, UnbootedHost)
    network, bridge = [("cbr0", "cni0"), ("pods", "br-pods")][seed % 2]
    config = {"cniVersion": "1.0.0", "name": network, "type": "flannel"}
    config["delegate"] = {"bridge": bridge, "isDefaultGateway": True, "ipMasq": True}
    net_conf = MIXED_NET_CONF | {"Backend": BACKENDS[backend], "EnableNFTables": bool(seed % 2)}
    planted, path = Planted(node), tmp_path / "nodes.json"
    planted.plant(some(chance, on_the_host(chance)))
    reserved = node.directory / f"lib/cni/networks/{network}/10.244.1.{chance.randrange(3, 6)}"
    reserved.parent.mkdir(parents=True)
    reserved.write_bytes(BY_HAND)
    node.pyflannel("install", "--plugins-only")
    node.bin = Path(node.bin)

    def start():
        flags = (f"--nodes-file={path}", "--ip-masq", "--ip-blackhole-route", "--sweep-interval=1")
        return node.flanneld(*flags, net_conf=net_conf).ready()

    def lease(peers):
        path.write_text(listing(node.address, peers))

    def routed():
        listed = node.ip("route show root 10.244.0.0/21")
        return {r["dst"] for r in listed if "gateway" in r and "metric" not in r}

    lease([2, 3])
    daemon, pods = start(), [node.attach("first", config)]
    planted.plant(some(chance, on_our_links(chance, bridge, backend != "host-gw" and nodes.DEVICE)))
    for count, event in enumerate(
        chance.sample(["add", "add", "del", "die", "lease", "restart"], 6)
    ):
        if event == "add":
            pods.append(node.attach(f"pod{count}", config))
        elif event == "del":
            node.plugin("DEL", config, node.attach(f"pod{count}", config)).ok()
        elif event == "die":
            node.run(f"ip netns del {node.attach(f'pod{count}', config).name}")
        elif event == "lease":
            lease(peers := chance.sample(range(2, 8), 3))
            wanted = {f"10.244.{n}.0/24" for n in peers}
            daemon.until(lambda wanted=wanted: routed() == wanted)
        else:
            daemon.stop()
            daemon = start()
        assert planted.missing() == set(), event
    daemon.stop()
    assert b"pods are attached" in node.pyflannel("uninstall", check=False).stderr
    node.pyflannel("uninstall", "--force")

    assert planted.missing() == set()
    assert (reserved.read_bytes(), routed()) == (BY_HAND, set())
    assert set(node.reservations(network)) == {reserved.name}
    assert not list(node.directory.glob("lib/cni/flannel/*"))
    assert all("eth0" not in pod.links() for pod in pods)
    assert "flannel" not in node.rules().replace("FLANNEL-AUDIT", "").lower()


@contextmanager
def running(node, path):
    """The daemon's loop on the simulator, on a thread."""
    stop, nodes_store = threading.Event(), FileStore(str(path), "n1", node.config)
    health = Health(str(node.directory / "subnet.status.json"), None)
    health.describe("flags", {"ipam-dir": node.options.ipam_dir})
    health.describe("netConf", settings.net_conf([node.config]))
    follower = Follower(nodes_store.watch, lambda problem: None)
    family = Family(node.config, Locator(node.host, node.options, 4), node.backend(follower.start))
    agent = loop.Agent(
        follower, Reconciler("n1", nodes_store, [family], node.options), health, stop
    )
    (thread := threading.Thread(target=agent.run, args=(lambda: None,))).start()
    try:
        yield
    finally:
        stop.set()
        thread.join(30)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("backend", ["vxlan", "host-gw"])
def test_on_windows(sim, client, tmp_path, monkeypatch, backend, seed):
    saved, tmp_path = tmp_path / "saved", tmp_path / "node"
    tmp_path.mkdir()
    monkeypatch.setattr(saved_config, "DEFAULT_DIRECTORY", str(saved))
    monkeypatch.setattr(store, "DEFAULT_DIRECTORY", str(tmp_path))
    sim.queries_until_up = 0
    chance, path = random.Random(f"{backend} {seed}"), tmp_path / "nodes.json"
    node = nodes.HnsNode(tmp_path, backend, sim, client, sweep_interval=0.2)
    name, subnet_file = node.config.name, Path(node.options.subnet_file)
    a, b, c = chance.sample(range(100, 250), 3)
    # With this network the switch outlasts ours. Without it, the routes must survive two moves.
    kinds = [("nat", "NAT"), *[("External", "L2Bridge")] * (seed % 2)]
    networks = [sim.add_network(n, kind, f"172.20.{i}.0/24") for i, (n, kind) in enumerate(kinds)]
    sim.follow()
    names = [f"pod{n}_{name}" for n in range(4)] + [f"{name}_ep", "web_nat"]
    endpoints = [
        sim.add_endpoint(each, networks[0], f"172.20.0.{i}") for i, each in enumerate(names, 5)
    ]
    routes = {
        f"10.244.{a}.0/24": "192.0.2.1",
        f"10.244.{b}.0/25": "192.0.2.99",
        f"172.16.{c}.0/24": "192.0.2.1",
    }
    for destination, next_hop in routes.items():
        sim.host.add_route(host.Route(sim.host.index_of(host.ADDRESS), destination, next_hop))
    (reserved := tmp_path / name / f"10.244.1.{chance.randrange(4, 7)}").parent.mkdir()
    reserved.write_bytes(BY_HAND)
    theirs = {each["ID"] for each in (*networks, *endpoints)}

    def snapshot():
        objects = [
            e for kind in ("Network", "Endpoint") for e in sim.all(kind) if e["ID"] in theirs
        ]
        return objects, routes.items() & sim.host.next_hops().items(), reserved.read_bytes()

    def call(command, pod):
        env = calls.environment(command, pod, namespaces.setdefault(pod, sim.add_namespace()))
        return calls.in_process("flannel", env, config, client).ok()

    def lease(peers):
        path.write_text(listing(host.ADDRESS, peers, mac))
        wanted = {f"10.244.{n}.0/24" for n in peers}
        eventually(lambda: {each[0] for each in held()} - routes.keys() == wanted)

    def held():
        with sim.at_rest():
            return node.peers()

    before, namespaces, mac = snapshot(), {}, None
    config = {
        "cniVersion": "1.0.0",
        "name": name,
        "type": "flannel",
        "subnetFile": str(subnet_file),
    }
    config |= {"dataDir": str(saved), "ipam": {"dataDir": str(tmp_path)}}
    config["delegate"] = {"type": "win-overlay" if node.config.backend == "vxlan" else "win-bridge"}
    path.write_text(listing(host.ADDRESS, []))
    for start in range(2):
        with running(node, path):
            if node.config.backend == "vxlan":
                eventually(lambda: client.networks(name) and client.networks(name)[0].router_mac)
                mac = client.networks(name)[0].router_mac.lower().replace("-", ":")
            lease(chance.sample(range(2, 8), 3))
            eventually(subnet_file.exists)
            for pod in (f"pod{start}", f"pod{start + 2}"):
                call("ADD", pod)
            call("DEL", f"pod{start + 2}")
            lease(chance.sample(range(2, 8), 2))
        assert snapshot() == before

    ledger = Ledger(str(tmp_path / "bin"), subnet_file=str(subnet_file))
    ledger.make_directories(ledger.home)
    with pytest.raises(flannel.FlannelError, match=rf"attached \(pod0_{name}, pod1_{name}\)"):
        list(removal.steps(ledger, client, keeps_network=False, is_forced=False))
    for step in list(removal.steps(ledger, client, keeps_network=False, is_forced=True)):
        step.do()

    assert snapshot() == before
    assert {each["ID"] for each in (*sim.all("Network"), *sim.all("Endpoint"))} == theirs
    assert {each[0] for each in node.peers()} <= routes.keys()
    assert set(calls.reservations(reserved.parent)) == {reserved.name}
    assert not list((saved).iterdir())
