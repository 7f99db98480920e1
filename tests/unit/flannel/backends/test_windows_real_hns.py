"""The daemon and the plugins on an HNS that does what public reports show."""

from ipaddress import IPv4Network

import pytest

from flannel.errors import FlannelError, SetupError
from hns.testing import documents
from hns.testing.host import ADDRESS
from tests.support.calls import reservations
from tests.support.windows_node import BRIDGE, OVERLAY, SUBNET, UNDERLAY, peer

BOTH = pytest.mark.parametrize("config", [OVERLAY, BRIDGE], ids=["vxlan", "host-gw"])
LISTED_MAC = bytes.fromhex("00155daabb01")


@pytest.fixture
def pod(tmp_path):
    ipam = {"type": "host-local", "subnet": str(SUBNET), "dataDir": str(tmp_path)}
    return {"cniVersion": "1.1.0", "name": "cbr0", "type": "win-bridge", "ipam": ipam}


@BOTH
@pytest.mark.parametrize("name", ["vEthernet (Ethernet)", "vEthernet (Ethernet) 2", "renamed"])
def test_a_virtual_adapter_is_not_named(start, sim, config, name):
    sim.add_network("External", "Overlay" if config is OVERLAY else "L2Bridge", "192.168.255.0/30")
    sim.follow()
    index = sim.host.index_of(ADDRESS)
    sim.host.adapters[index] = sim.host.adapters[index]._replace(name=name)
    start(config).reconcile()
    ours = sim.all("Network")[1]
    assert (ours["Name"], documents.settings(ours, "NetAdapterName")) == (config.name, [])


def test_a_bridge_whose_address_only_v1_shows_gets_ready_and_takes_pods(start, sim, on_hns, pod):
    sim.behaviour = sim.behaviour._replace(bridge_address_is_v1_only=True)
    start(BRIDGE).reconcile(peer(2))
    assert sim.host.next_hops()["10.244.2.0/24"] == "192.0.2.20"
    assert on_hns("ADD", pod).address() == "10.244.1.3"


@BOTH
def test_kube_proxys_endpoints_do_not_block_a_new_subnet(start, sim, config):
    start(config).reconcile()
    sim.add_kube_proxy(sim.all("Network")[0], "10.244.1.77")  # A VIP that we did not reserve.
    start(config).reconcile(subnet=IPv4Network("10.244.9.0/24"))
    (network,) = sim.all("Network")
    assert documents.subnets(network)[0]["IpAddressPrefix"] == "10.244.9.0/24"


@pytest.mark.parametrize("holder", ["container", "namespace"])
def test_an_unnamed_endpoint_that_is_attached_blocks_it(start, sim, holder):
    start().reconcile()
    fields = {
        "container": {"_attached": ["c1"]},
        "namespace": {"HostComputeNamespace": sim.add_namespace()},
    }
    sim.add_endpoint("", sim.all("Network")[0], "10.244.1.77", **fields[holder])
    with pytest.raises(SetupError, match="1 endpoints"):
        start().reconcile(subnet=IPv4Network("10.244.9.0/24"))


@pytest.mark.parametrize("keeps_namespaces", [True, False])
def test_a_bridge_that_a_reboot_left_without_its_switch_is_replaced_once_it_has_no_pods(
    start, sim, clock, on_hns, pod, keeps_namespaces
):
    start(BRIDGE).reconcile(peer(2))
    on_hns("ADD", pod).ok()
    (before,), namespaces = sim.all("Network"), dict(sim.objects["Namespace"])
    sim.reboot()
    node = start(BRIDGE)
    with pytest.raises(FlannelError, match=r"no management address|refuses the gateway"):
        node.reconcile(peer(2))
    clock(61)
    if keeps_namespaces:  # Then only its DEL shows that the pod has ended.
        sim.objects["Namespace"].update(namespaces)
        with pytest.raises(SetupError, match=r"still down after 60 s.*1 endpoints"):
            node.reconcile(peer(2))
        assert [each["ID"] for each in sim.all("Network")] == [before["ID"]]
        on_hns("DEL", pod).ok()
    with pytest.raises(FlannelError):
        node.reconcile(peer(2))
    node.reconcile(peer(2))
    assert [each["ID"] != before["ID"] for each in sim.all("Network")] == [True]
    assert sim.host.index_of("10.244.1.2") in sim.host.forwarding
    assert sim.host.next_hops()["10.244.2.0/24"] == "192.0.2.20"


def test_a_slow_hns_gets_more_time_after_each_replacement(start, sim, clock):
    sim.queries_until_up, node, deletions = 999, start(), []
    for _ in range(8):
        with pytest.raises(FlannelError):
            node.reconcile()
        deletions.append(sim.writes().count("HcnDeleteNetwork"))
        clock(61)
    assert deletions == [0, 1, 1, 1, 2, 2, 2, 2]


@pytest.mark.parametrize("code", [0x800706B5, 0x800706BB, 0x800706BF, 0x8007045B])
@pytest.mark.parametrize("function", ["HcnEnumerateNetworks", "HNSCall", "HcnCreateEndpoint"])
def test_an_hns_that_is_starting_or_stopping_asks_for_a_retry(sim, on_hns, pod, function, code):
    sim.add_network("cbr0", "L2Bridge")
    sim.fail(function, code)
    assert "HNS is not answering" in on_hns("ADD", pod).error(11)
    on_hns("ADD", pod).ok()


@pytest.mark.parametrize("function", ["HcnOpenNamespace", "HcnModifyNamespace"])
def test_del_goes_on_when_the_namespace_fails(sim, on_hns, pod, tmp_path, function):
    sim.add_network("cbr0", "L2Bridge")
    on_hns("ADD", pod).ok()
    sim.fail(function, documents.NO_SWITCH_PORT)
    answer = on_hns("DEL", pod)
    assert b"was not taken out of its namespace" in answer.stderr
    if not sim.behaviour.deletes_from_namespace:
        assert "0x803B002C" in answer.error(5)
        assert reservations(tmp_path / "cbr0") == {"10.244.1.3": "pod1"}
        answer = on_hns("DEL", pod)
    answer.ok()
    assert (sim.all("Endpoint"), reservations(tmp_path / "cbr0")) == ([], {})


def test_batching_is_tried_again_ever_less_often(start, sim, clock):
    node, three = start(), [peer(2), peer(3), peer(4)]
    node.reconcile()

    def writes(*peers):
        before = sim.calls.count("HcnModifyNetwork")
        node.reconcile(*peers)
        return sim.calls.count("HcnModifyNetwork") - before

    sim.fail("HcnModifyNetwork", 0x800705B4)  # A time-out.
    assert (writes(*three), writes()) == (4, 3)
    clock(61)
    sim.fail("HcnModifyNetwork", 0x800705B4)
    assert writes(*three) == 4
    clock(61)
    assert writes() == 3
    clock(61)
    assert (writes(*three), writes()) == (1, 1)


@pytest.mark.parametrize("answer", ["taken", "ignored", "refused"])
def test_after_a_reboot_hns_is_asked_for_the_listed_mac(start, sim, answer):
    start().reconcile()
    sim.reboot()
    sim.behaviour = sim.behaviour._replace(chosen_mac=answer)
    mac = start().backend.prepare(UNDERLAY, SUBNET, LISTED_MAC, force_mac=True)
    assert mac.hex() == ("00155daabb01" if answer == "taken" else "00155daabb02")
    assert len(sim.all("Network")) == 1
