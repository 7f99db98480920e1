"""flanneld.exe, on a real kube-apiserver and the simulator."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from hns.testing import documents
from hns.testing.host import METADATA
from tests.simulator import model
from tests.support.calls import SUBNET_ENV, environment, reservations, v2
from tests.support.etcd import value
from tests.support.hosts import LAN_ADDRESS, entries, http_get
from tests.support.kubernetes import annotations
from tests.support.tools import eventually
from tests.support.windows_node import remote_subnets, routes
from tests.support.wine import SCRIPTS

ROUTER_MAC = "00:15:5d:aa:bb:01"
STORE = "C:/var/lib/cni/networks/flannel.4096"
CONFIG = {"name": "flannel.4096", "type": "flannel", "delegate": {"type": "win-overlay"}}


@pytest.fixture(autouse=True)
def own_node(cluster):
    cluster.add_node("win1", "10.244.1.0/24")


def add_peer(cluster, number):
    subnet = f"10.244.{2 + number // 2}.{number % 2 * 128}/25"
    cluster.add_peer(
        f"n{number}", subnet, "192.0.2.20", f"02:00:00:00:{number.to_bytes(2).hex(':')}"
    )
    return subnet


def test_a_windows_node_and_a_linux_node_program_each_other(windows, sim, cluster, node, start):
    cluster.add_node("n1", "10.244.2.0/24")
    linux = node.flanneld("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}").ready()
    sim.fail("HcnEnumerateNetworks", model.RPC_UNAVAILABLE)

    daemon = start("--ip-masq", "--hns-debug").ready()

    (network,) = sim.all("Network")
    assert (network["Name"], network["Type"], network["Flags"]) == ("flannel.4096", "Overlay", 8)
    assert v2("HostRoute") in network["Policies"]
    linux_mac = node.links()["flannel.4096"]["address"]
    assert remote_subnets(sim) == [
        {
            "DestinationPrefix": "10.244.2.0/24",
            "IsolationId": 4096,
            "ProviderAddress": node.address,
            "DistributedRouterMacAddress": linux_mac.upper().replace(":", "-"),
        }
    ]
    assert cluster.published("win1") == annotations(windows.host.address, ROUTER_MAC)
    assert windows.state_files()["C:/run/flannel/subnet.env"] == SUBNET_ENV
    assert "HNS < 0x800706BA" in daemon.log()
    linux.until(lambda: node.peers() == entries(("10.244.1.0/24", "192.0.2.10", ROUTER_MAC)))
    cluster.delete_node("n1")
    daemon.until(lambda: remote_subnets(sim) == [])


def test_on_a_node_list_it_says_which_mac_to_add(windows, start):
    entry = "nodes:\r\n- name: win1\r\n  publicIP: 192.0.2.10\r\n  podCIDR: 10.244.1.0/24\r\n"
    windows.write("C:/etc/nodes.yaml", entry)
    daemon = start(store=[r"--nodes-file=C:\etc\nodes.yaml"]).says(f"vtepMAC: {ROUTER_MAC}")
    assert "C:/run/flannel/subnet.env" not in windows.state_files()
    windows.write("C:/etc/nodes.yaml", f"{entry}  vtepMAC: {ROUTER_MAC}\r\n")
    daemon.ready()
    assert "C:/run/flannel/subnet.env" in windows.state_files()


def test_three_hundred_peers_take_under_a_hundred_calls_and_a_restart_no_write(sim, cluster, start):
    subnets = {add_peer(cluster, number) for number in range(300)}
    sim.host.tamper = lambda network: network.update(
        Type="L2Bridge"
    )  # Realise no peer: it is slow.
    start().ready()
    assert set(routes(sim)) == subnets
    assert len(sim.calls) <= 100
    start.kill()
    writes, version = sim.writes(), cluster.node("win1")["metadata"]["resourceVersion"]
    start("--iface=eth0").ready()
    assert (sim.writes(), cluster.node("win1")["metadata"]["resourceVersion"]) == (writes, version)


@pytest.mark.parametrize("name", ["Ethernet0 2", "イーサネット"])
def test_the_adapter_is_chosen_by_its_exact_name(windows, sim, kernel, start, name):
    kernel.nic_name = name
    start(f"--iface={name}").ready().says(f"over {name}")
    named = documents.settings(sim.all("Network")[0], "NetAdapterName")
    assert named == [{"NetworkAdapterName": name}]


def test_it_lives_through_the_outage_that_the_first_network_causes(
    windows, sim, kernel, cluster, start
):
    windows.host.run(f"ip route add {METADATA} via {LAN_ADDRESS}")
    kernel.is_slow, before = True, kernel.next_hops()
    daemon = start().says("waiting for eth0 to have an address")
    assert kernel.next_hops() == {}
    missed = add_peer(cluster, 1)  # The watch that would have told of it is dead.
    with sim.lock:
        kernel.end_outage()
    daemon.ready().until(lambda: list(routes(sim)) == [missed])
    assert kernel.next_hops() == before
    assert METADATA in before


def test_a_restart_during_the_outage_gets_even_the_default_route_back(windows, sim, kernel, start):
    kernel.is_slow, before = True, kernel.next_hops()
    start().says("waiting for HNS")
    start.kill()
    with sim.lock:
        kernel.end_outage()
    windows.host.run("ip route del default")
    start().ready()
    assert kernel.next_hops() == before


def test_after_hns_restarts_all_is_restored_and_lost_pods_are_named(windows, sim, cluster, start):
    first = add_peer(cluster, 1)
    daemon = start("--sweep-interval=1").ready()
    address = windows.plugin(CONFIG, environment("ADD", netns=sim.add_namespace())).address()

    sim.restart()

    daemon.until(lambda: list(routes(sim)) == [first], 60)
    expected = annotations(windows.host.address, "00:15:5d:aa:bb:02")
    daemon.until(lambda: cluster.published("win1") == expected)
    daemon.until(lambda: windows.status()["lostPods"] == {"pod1": address})
    nudges = (cluster.add_node(f"nudge{n}") for n in range(1000))  # Sooner than the timer.
    daemon.until(lambda: f"freed {address}" in daemon.log() or next(nudges))
    assert reservations(windows.path(STORE)) == {"10.244.1.2": "kube-proxy"}


def test_the_probes_answer_while_an_hns_call_hangs(windows, sim, start):
    hanging, released = threading.Event(), threading.Event()
    sim.before("HcnCreateNetwork", lambda: (hanging.set(), released.wait(60)))
    daemon = start("--healthz-ip=127.0.0.1", "--healthz-port=8081")
    assert hanging.wait(60), daemon.log()
    answers = [http_get(windows.host, 8081, path)[0] for path in ("/healthz", "/readyz")]
    released.set()
    assert answers == [200, 503]
    daemon.ready()
    assert http_get(windows.host, 8081, "/readyz") == (200, "ok\n")
    timed = 'flannel_hns_call_seconds_count{function="HcnCreateNetwork"} 1.0'
    assert timed in http_get(windows.host, 8081, "/metrics")[1]
    assert b"source VIP  10.244.1.2" in windows.run(rf"{SCRIPTS}\pyflannel.exe", "status").stdout
    assert start().says("another flanneld is running").exit_code() == 1


def test_it_takes_a_lease_from_etcd(sim, etcd, start):
    etcd.configure({"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan"}})
    etcd.put("10.244.200.0-24", value("192.0.2.20", "02:00:00:00:00:02"))
    start(store=[etcd.flag]).ready()
    assert routes(sim) == {"10.244.200.0/24": "192.0.2.20"}
    assert value("192.0.2.10", ROUTER_MAC) in map(json.loads, etcd.leases().values())


def test_in_a_host_process_container_it_finds_its_volumes(windows, cluster, start):
    secrets = "C:/var/hpc/var/run/secrets/kubernetes.io/serviceaccount"
    cluster.mount_service_account(windows.path(secrets))
    net_conf = {"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan", "Name": "mounted"}}
    windows.write("C:/var/hpc/etc/kube-flannel/net-conf.json", json.dumps(net_conf))
    windows.write("C:/var/hpc/run/flannel/subnet.env", "not the host's")
    api = {"KUBERNETES_SERVICE_HOST": LAN_ADDRESS, "KUBERNETES_SERVICE_PORT": "6443"}
    start(
        store=["--kube-subnet-mgr"], CONTAINER_SANDBOX_MOUNT_POINT="C:\\var\\hpc\\", **api
    ).ready()
    assert windows.status()["network"] == "mounted"
    assert "FLANNEL_SUBNET" in windows.state_files()["C:/run/flannel/subnet.env"]


def test_wait_and_kube_proxy_config_after_a_reboot(windows, sim, start):
    windows.write("C:/run/flannel/subnet.env", SUBNET_ENV)
    pyflannel = rf"{SCRIPTS}\pyflannel.exe"
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(windows.run, pyflannel, "wait", "--timeout=60")
        eventually(lambda: sim.calls.count("HcnEnumerateNetworks") > 1)
        assert not waiting.done()
        start().ready()
        assert b"ready: 10.244.1.0/24 on flannel.4096" in waiting.result().stdout
    config = yaml.safe_load(windows.run(pyflannel, "kube-proxy-config").stdout)
    assert config["winkernel"] == {"networkName": "flannel.4096", "sourceVip": "10.244.1.2"}
    added = windows.plugin(CONFIG, environment("ADD", netns=sim.add_namespace()))
    assert added.address() == "10.244.1.3"


def test_selftest_passes_through_the_real_exports(windows, sim, kernel):
    windows.host.run(f"ip route add {METADATA} via {LAN_ADDRESS}")
    before = kernel.next_hops()
    done = windows.run(rf"{SCRIPTS}\pyflannel.exe", "selftest", "--yes")
    assert b"not checked  Host/host_process" in done.stdout
    assert b"held         Host/file_in_use" in done.stdout
    assert done.stdout.strip().endswith(b"0 failed, 1 not checked")
    assert (any(sim.objects.values()), kernel.next_hops()) == (False, before)
