"""What making the virtual switch costs the adapter is put back, or the network is rolled back."""

import logging
import threading
from ipaddress import ip_address

import pytest

from flannel.backends.windows import host_link
from flannel.errors import FlannelError
from hns.testing.host import ADDRESS, METADATA, Adapter, Route
from tests.support.windows_node import BRIDGE, OVERLAY, UNDERLAY

pytestmark = pytest.mark.parametrize("config", [OVERLAY, BRIDGE], ids=["vxlan", "host-gw"])


@pytest.fixture(autouse=True)
def quick(monkeypatch, caplog):
    monkeypatch.setattr(host_link, "_TICK_SECONDS", 0.001)
    caplog.set_level(logging.INFO)


def mtu(sim):
    return sim.host.mtu_of(sim.host.index_of(ADDRESS))


def reconcile(node, sim):
    """With the adapter's MTU as it is before the pass. Returns the MTU that pods' follows from."""
    node.reconcile(underlay=(underlay := UNDERLAY._replace(mtu=mtu(sim))))
    return underlay.mtu


def host(sim):
    return dict(sim.host.adapters), sorted(sim.host.routes)


def tick(node):
    (watch,) = node.backend.keepalives()
    next(watch)


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_reset_mtu_is_put_back_before_pods_can_use_it(start, sim, config, caplog, is_slow):
    sim.host.adapters[2] = Adapter("eth0", [ADDRESS], 1460)
    sim.host.switch_mtu, sim.host.is_slow, node = 1500, is_slow, start(config)
    if is_slow:
        with pytest.raises(FlannelError, match="no adapter has"):
            reconcile(node, sim)
        sim.host.end_outage()
        with pytest.raises(FlannelError, match="only just been put back"):
            reconcile(node, sim)
    assert reconcile(node, sim) == mtu(sim) == 1460
    assert "put back the MTU 1460 on vEthernet (eth0), which had 1500" in caplog.text
    writes = sim.writes()
    assert reconcile(start(config), sim) == 1460
    assert sim.writes() == writes


def test_the_mtu_returns_after_a_reboot_unless_an_operator_has_changed_it(start, sim, config):
    sim.host.adapters[2], sim.host.switch_mtu = Adapter("eth0", [ADDRESS], 1460), 1500
    reconcile(start(config), sim)
    sim.reboot(keeps_switch=True)
    start(config).backend._link.recover(threading.Event())
    assert reconcile(node := start(config), sim) == mtu(sim) == 1460
    sim.host.set_mtu(sim.host.index_of(ADDRESS), 1500)
    assert reconcile(node, sim) == reconcile(start(config), sim) == mtu(sim) == 1500


def lose_the_address(sim):
    sim.host.loses_static_settings = True


def lose_the_mtu(sim):
    sim.host.adapters[2] = Adapter("eth0", [ADDRESS], 9001)
    sim.host.switch_mtu = sim.host.largest_mtu = 1500


def lose_a_second_address(sim):
    def drop():
        index = sim.host.index_of(ADDRESS)
        sim.host.adapters[index] = sim.host.adapters[index]._replace(addresses=[ADDRESS])

    sim.host.adapters[2] = Adapter("eth0", [ADDRESS, "192.0.2.99"])
    sim.on_reply = lambda name: sim.host.index_of(ADDRESS) != 2 and drop()


def lose_a_route(sim):
    add = sim.host.add_route
    sim.host.add_route = lambda route: add(route) if route.ifindex == 2 else 87


@pytest.mark.parametrize(
    ("lose", "named"),
    [
        (lose_the_address, f"the address {ADDRESS}"),
        (lose_a_second_address, "the address 192.0.2.99"),
        (lose_the_mtu, "the MTU 9001 (it has 1500)"),
        (lose_a_route, f"the route to {METADATA} via the link"),
    ],
)
def test_what_cannot_be_put_back_rolls_the_network_back_for_good(
    start, sim, config, clock, caplog, tmp_path, lose, named
):
    sim.host.routes.append(Route(2, METADATA, "0.0.0.0"))
    lose(sim)
    before, node = host(sim), start(config)
    with pytest.raises(FlannelError):
        reconcile(node, sim)
    tick(node)
    assert len(sim.all("Network")) == 1
    clock(61)
    tick(node)  # With no address, a pass would not reach the backend.
    tick(node)
    assert (sim.all("Network"), host(sim), node.redials) == ([], before, 1)
    assert f"cost eth0 {named}, so it was rolled back" in caplog.text
    writes = sim.writes()
    with pytest.raises(FlannelError, match="rolled back; create an external virtual switch"):
        reconcile(node, sim)
    assert (sim.writes(), (tmp_path / "subnet.link.json").exists()) == (writes, False)


def test_a_daemon_that_restarts_on_a_host_with_no_address_rolls_back(
    start, sim, client, config, tmp_path, monkeypatch
):
    lose_the_address(sim)
    before = host(sim)
    with pytest.raises(FlannelError):
        start(config).reconcile()
    monkeypatch.setattr(host_link, "_TRIAL_SECONDS", 0.5)
    host_link.HostLink(client, f"{tmp_path}/subnet.env").recover(threading.Event())
    assert (sim.all("Network"), host(sim)) == ([], before)


def test_a_network_with_pods_is_never_rolled_back(start, sim, config, clock, caplog):
    sim.add_network("External", "Overlay" if config is OVERLAY else "L2Bridge", "192.168.255.0/30")
    sim.follow()
    addresses = sim.host.adapters[sim.host.index_of(ADDRESS)].addresses
    addresses.append("192.0.2.99")
    (node := start(config)).reconcile()
    sim.add_endpoint(f"pod_{config.name}", sim.all("Network")[1], "10.244.1.9")
    addresses.pop()
    clock(61)
    node.reconcile()
    assert len(sim.all("Network")) == 2
    assert "192.0.2.99; the network stays, because it has pods" in caplog.text


def test_a_later_change_of_address_is_not_blamed_on_the_switch(start, sim, config, clock, tmp_path):
    (node := start(config)).reconcile()
    assert not (tmp_path / "subnet.link.json").exists()
    sim.host.adapters[sim.host.index_of(ADDRESS)].addresses[0] = str(ip_address(ADDRESS) + 1)
    clock(61)
    tick(node)
    assert len(sim.all("Network")) == 1


@pytest.mark.parametrize("content", ["", "[]", '{"addresses": []}', '{"addresses": ["x"]}'])
def test_a_damaged_record_is_named_and_blocks_nothing(start, config, tmp_path, caplog, content):
    (tmp_path / "subnet.link.json").write_text(content)
    start(config).reconcile()
    assert "settings cannot be restored from" in caplog.text
