"""The source VIP, and the sweep for leaked addresses."""

import json
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Network

import pytest

from cni.ipam import store
from cni.request import Owner
from tests.simulator import model
from tests.support.calls import SUBNET_ENV, keeping, reservations
from tests.support.windows_node import SUBNET, UNDERLAY, about_to_create

RKE2, K3S = "kube-proxy\r\nsource-vip", "dummy\r\ndummy"


@pytest.fixture
def config(tmp_path):
    ipam = {"type": "host-local", "subnet": "10.244.1.0/24", "dataDir": str(tmp_path)}
    return {"cniVersion": "1.1.0", "name": "flannel.4096", "type": "win-overlay", "ipam": ipam}


@pytest.fixture
def reserve(tmp_path):
    def write(address, owner, network="flannel.4096"):
        (tmp_path / network).mkdir(exist_ok=True)
        (tmp_path / network / address).write_bytes(owner.encode())

    return write


@pytest.fixture
def dead_pod(reserve, tmp_path):
    def leave(address, container):
        reserve(address, f"{container}\r\neth0")
        store.Store(str(tmp_path / "flannel.4096")).mark(Owner(container, "eth0"))

    return leave


@pytest.fixture
def by_flannel(tmp_path):
    """With directories of its own, of which the daemon is not told."""
    (tmp_path / "subnet.env").write_text(SUBNET_ENV)
    return {
        "cniVersion": "1.1.0",
        "name": "flannel.4096",
        "type": "flannel",
        "subnetFile": str(tmp_path / "subnet.env"),
        "dataDir": str(tmp_path / "saved"),
        "ipam": {"dataDir": str(tmp_path / "run/cni-ipam")},
        "delegate": {"type": "win-overlay"},
    }


@pytest.fixture
def sweep(clock):
    def twice(node):
        for _ in range(2):
            clock(61)
            node.reconcile()

    return twice


def source_vip(node):
    node.reconcile()
    return node.backend.status()["sourceVip"]


def test_the_source_vip_is_reserved_as_rke2_would_and_once(start):
    node = start()
    assert source_vip(start()) == source_vip(node) == "10.244.1.2"
    assert (node.store / "10.244.1.2").read_bytes() == RKE2.encode()
    assert len(reservations(node.store)) == 1


@pytest.mark.parametrize(
    ("owner", "network"), [(RKE2, "flannel.4096"), (K3S, "flannel.4096"), (K3S, "vxlan0")]
)
def test_an_existing_one_is_adopted_and_no_pod_or_sweep_takes_it(
    start, sim, on_hns, config, reserve, sweep, owner, network
):
    reserve("10.244.1.4", owner, network)
    node = start()
    assert source_vip(node) == "10.244.1.4"
    config["ipam"]["rangeEnd"] = "10.244.1.5"
    given = [on_hns("ADD", config, pod).address() for pod in "abc"]
    assert sorted(given) == ["10.244.1.2", "10.244.1.3", "10.244.1.5"]
    assert "no IP addresses" in on_hns("ADD", config, "d").error(11)
    on_hns("GC", config | keeping()).ok()
    sweep(node)
    assert list(reservations(node.store)) == ["10.244.1.4"]


def test_no_pod_gets_a_vip_that_k3s_reserves_later(start, on_hns, config, reserve):
    start().reconcile()
    reserve("10.244.1.3", K3S, "vxlan0")
    assert on_hns("ADD", config).address() == "10.244.1.4"


def test_it_is_no_address_that_a_pod_or_an_endpoint_has(start, sim, reserve):
    sim.add_endpoint("", sim.add_network("flannel.4096", "Overlay"), "10.244.1.3")
    reserve("10.244.1.2", "pod1\r\neth0")
    reserve("10.244.1.2", K3S, "vxlan0")
    assert source_vip(start()) == "10.244.1.4"


def test_it_keeps_its_address_if_the_store_is_wiped(start, sim):
    node = start()
    node.reconcile()
    sim.add_endpoint("", sim.all("Network")[0], "10.244.1.2")  # kube-proxy's.
    (node.store / "10.244.1.2").unlink()
    assert source_vip(node) == "10.244.1.2"
    assert reservations(node.store) == {"10.244.1.2": "kube-proxy"}


def test_it_follows_the_node_to_another_subnet(start, sim):
    node = start()
    node.reconcile()
    sim.add_endpoint("", sim.all("Network")[0], "10.244.1.2")  # kube-proxy's, which is no pod.
    node.reconcile(subnet=IPv4Network("10.244.7.0/24"))
    assert reservations(node.store) == {"10.244.7.2": "kube-proxy"}


def test_addresses_without_an_endpoint_are_freed_at_the_second_sweep(
    start, sim, on_hns, config, reserve, clock
):
    node = start()
    node.reconcile()
    for pod in ("live", "dead"):
        on_hns("ADD", config, pod).ok()
    sim.objects["Endpoint"].popitem()
    sim.add_endpoint("renamed", sim.all("Network")[0], "10.244.1.8")
    for address in ("10.244.1.8", "10.244.1.9"):
        reserve(address, "")
    reserve("fd00::3", "live\r\neth0")
    before = reservations(node.store)
    clock(61)
    node.reconcile()
    assert reservations(node.store) == before
    assert node.backend.status()["lostPods"] == {"dead": "10.244.1.4"}
    clock(61)
    node.reconcile()
    assert before.keys() - reservations(node.store).keys() == {"10.244.1.4"}


def test_a_lost_pod_is_named_at_once_and_until_its_del(
    start, sim, reserve, sweep, tmp_path, monkeypatch
):
    """Go's win-overlay added it, so the runtime's cache alone shows that it is a pod."""
    (cache := tmp_path / "results").mkdir()
    monkeypatch.setattr("cni.runtime_cache.DIRECTORY", str(cache))
    node = start()
    node.reconcile()
    reserve("10.244.1.3", "pod1\r\neth0")
    entry = {"networkName": "flannel.4096", "containerId": "pod1", "ifName": "eth0"}
    entry["result"] = {"interfaces": [{"name": "pod1_flannel.4096"}]}
    (cached := cache / "flannel.4096-pod1-eth0").write_text(json.dumps(entry))
    sim.restart()
    node.reconcile()
    assert node.backend.status()["lostPods"] == {"pod1": "10.244.1.3"}
    sweep(node)
    assert "10.244.1.3" not in reservations(node.store)
    assert node.backend.status()["lostPods"] == {"pod1": "10.244.1.3"}
    cached.unlink()
    node.reconcile()
    assert node.backend.status()["lostPods"] == {}


def test_after_three_reboots_only_what_pods_made_is_freed_with_its_record(
    start, sim, on_hns, config, by_flannel, sweep, tmp_path
):
    start().reconcile()
    by_hand = on_hns("ADD", config | {"type": "host-local"}, "printer").address()
    for boot in range(3):
        on_hns("ADD", by_flannel, f"pod{boot}").ok()
        on_hns("ADD", config, f"direct{boot}").ok()
        sim.restart()
        (node := start()).reconcile()
    live = on_hns("ADD", by_flannel, "live").address()
    sweep(node)
    assert reservations(node.store) == {"10.244.1.2": "kube-proxy", by_hand: "printer"}
    assert reservations(tmp_path / "run/cni-ipam/flannel.4096") == {live: "live"}
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["live"]


def test_no_pod_gets_the_vip_when_the_conflist_has_a_store_of_its_own(start, on_hns, by_flannel):
    assert source_vip(start()) == "10.244.1.2"
    assert on_hns("ADD", by_flannel).address() == "10.244.1.3"
    asking = by_flannel | {"runtimeConfig": {"ips": ["10.244.1.2"]}}
    assert "10.244.1.2 is in use" in on_hns("ADD", asking, "other").error(11)


def test_the_vip_is_no_address_that_a_pod_is_getting(start, sim, on_hns, by_flannel):
    node = start()
    node.backend.prepare(UNDERLAY, SUBNET, None, force_mac=False)
    with about_to_create(sim, on_hns, "ADD", by_flannel) as add:
        vip = source_vip(node)
    assert (add.result().address(), vip) == ("10.244.1.2", "10.244.1.3")


def test_the_vip_of_k3s_is_not_adopted_from_a_pod(start, sim, reserve):
    sim.add_endpoint("a_flannel.4096", sim.add_network("flannel.4096", "Overlay"), "10.244.1.2")
    reserve("10.244.1.2", K3S, "vxlan0")
    assert source_vip(start()) == "10.244.1.3"


def test_an_add_in_progress_keeps_its_address(start, sim, on_hns, config, sweep):
    node = start()
    node.reconcile()
    with about_to_create(sim, on_hns, "ADD", config) as add:
        sweep(node)
    assert reservations(node.store)[add.result().address()] == "pod1"
    assert node.backend.status()["lostPods"] == {}


def test_an_attachments_lock_holds_up_no_other(on_hns, sim, config, tmp_path):
    sim.add_network("flannel.4096", "Overlay")
    with ThreadPoolExecutor() as pool:
        with store.attachment_lock(str(tmp_path), "flannel.4096", "held"):
            blocked = pool.submit(on_hns, "DEL", config, "held")
            for pod in "abc":
                on_hns("ADD", config, pod).ok()
            assert not blocked.done()
        blocked.result().ok()


def test_nothing_is_freed_while_hns_cannot_say_what_exists(start, sim, dead_pod, sweep, caplog):
    node = start()
    node.reconcile()
    dead_pod("10.244.1.3", "pod1")
    sim.fail("HNSCall GET /endpoints", model.RPC_UNAVAILABLE, times=9)
    sweep(node)
    assert "10.244.1.3" in reservations(node.store)
    assert "cannot look for leaked addresses" in caplog.text


def test_the_sweep_can_be_turned_off(start, dead_pod, sweep):
    dead_pod("10.244.1.3", "pod1")
    sweep(node := start(sweep_interval=0))
    assert "10.244.1.3" in reservations(node.store)


def test_an_address_that_changes_hands_during_the_sweep_is_kept(
    start, sim, reserve, dead_pod, clock
):
    dead_pod("10.244.1.3", "dead")
    node = start()
    node.reconcile()
    clock(61)
    sim.before("HNSCall GET /endpoints", lambda: reserve("10.244.1.3", "new\r\neth0"))
    node.reconcile()
    assert reservations(node.store)["10.244.1.3"] == "new"
