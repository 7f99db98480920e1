"""flanneld on a list of nodes."""

import pytest

from tests.support.hosts import MIXED_NET_CONF, entries


def peer(number):
    return f"10.244.{number}.0/24", f"192.0.2.{10 + number}", f"0a:76:0a:f4:{number:02x}:00"


def listing(*numbers):
    lines = (f"- {{name: n{n}, podCIDR: {peer(n)[0]}, publicIP: {peer(n)[1]}}}" for n in numbers)
    return "\n".join(["nodes:", *lines])


@pytest.fixture
def nodes(tmp_path):
    path = tmp_path / "nodes.yaml"
    path.write_text(listing(1, 2))
    return path


@pytest.fixture
def daemon(node, nodes):
    return node.flanneld(f"--nodes-file={nodes}", "--ip-masq").ready()


def test_the_file_is_reread_when_it_changes(daemon, node, nodes):
    assert node.peers() == entries(peer(2))
    nodes.write_text(listing(1, 3))
    daemon.until(lambda: node.peers() == entries(peer(3)))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (None, "No such file"),
        ("", "nodes is missing"),
        (listing(1) + "\n- {name]", "not valid YAML"),
        (listing(3), "does not list this node"),
    ],
)
def test_a_broken_file_is_reported_and_prunes_nothing(daemon, node, nodes, content, reason):
    nodes.unlink() if content is None else nodes.write_text(content)
    daemon.says(reason)
    assert node.peers() == entries(peer(2))
    assert (
        node.flanneld(f"--nodes-file={nodes}", "--subnet-file=/run/other").says(reason).exit_code()
        == 1
    )
    nodes.write_text(listing(1, 2, 3))
    daemon.until(lambda: node.peers() == entries(peer(2), peer(3)))


def test_drift_is_repaired(daemon, node):
    rules = node.rules()
    node.run("ip link del flannel.4096")
    node.run("nft flush ruleset")
    node.subnet_file.unlink()
    daemon.until(lambda: node.subnet_file.exists() and node.rules())
    assert (node.peers(), node.rules()) == (entries(peer(2)), rules)
    assert node.links()["flannel.4096"]["address"] == peer(1)[2]


def test_a_device_with_other_settings_is_brought_into_line(daemon, node, nodes):
    daemon.stop()
    node.run("ip link set flannel.4096 address 02:00:00:00:00:09 mtu 1000 down")
    node.run("ip addr add 10.244.9.0/32 dev flannel.4096")
    for port in (4789, 4790, 0):
        net_conf = MIXED_NET_CONF | {"Backend": {"Type": "vxlan", "VNI": 4096, "Port": port}}
        node.flanneld(f"--nodes-file={nodes}", net_conf=net_conf).ready().stop()
        link = node.links()["flannel.4096"]
        held = link["address"], link["mtu"], link["linkinfo"]["info_data"]["port"]
        assert held == (peer(1)[2], 1450, port or 8472)
        assert (node.addresses("flannel.4096"), node.peers()) == (
            {"10.244.1.0/32"},
            entries(peer(2)),
        )


def test_another_programs_link_of_that_name_is_left_alone(node, nodes):
    node.run("ip link add flannel.4096 type bridge")
    node.flanneld(f"--nodes-file={nodes}").says("flannel.4096 exists and is not a VXLAN device")
    assert node.links()["flannel.4096"]["linkinfo"]["info_kind"] == "bridge"
    assert not node.subnet_file.exists()


def test_an_interface_that_is_made_again_is_found_again(node, nodes):
    make = "link add uplink up type bridge\naddr add 198.51.100.1/24 dev uplink\n"
    node.run("ip -batch -", input=make.encode())
    daemon = node.flanneld(f"--nodes-file={nodes}", "--iface=uplink").ready()
    node.run("ip -batch -", input=f"link del uplink\n{make}".encode())
    nodes.write_text(listing(1, 3))
    daemon.until(lambda: "flannel.4096" in node.links() and node.peers() == entries(peer(3)))


def test_a_subnet_that_holds_the_hosts_address_is_refused(node, nodes):
    subnet, reason = "192.0.2.0/24", "holds the host's address 192.0.2.11"
    nodes.write_text(listing(1).replace("10.244.1.0/24", subnet))
    net_conf = {"Network": "192.0.0.0/16", "Backend": {"Type": "vxlan"}}
    assert node.flanneld(f"--nodes-file={nodes}", net_conf=net_conf).says(reason).exit_code() == 1
    assert list(node.links()) == ["lo", "eth0"]


def test_a_list_that_is_cut_short_changes_nothing_even_after_a_reboot(node, nodes):
    entry = "- name: n{0}\n  podCIDR: 10.244.{0}.0/24\n  publicIP: 192.0.2.{1}\n"
    whole = "nodes:\n" + "".join(entry.format(*each) for each in [(1, 11), (2, 122), (3, 13)])
    wanted = entries((peer(2)[0], "192.0.2.122", peer(2)[2]), peer(3))
    nodes.write_text(whole)
    daemon = node.flanneld(f"--nodes-file={nodes}").ready()
    nodes.write_text(whole[: whole.index(".122") + 3])
    daemon.says("was cut short inside line 7").stop()
    assert node.peers() == wanted

    node.run("sh -c 'ip link del flannel.4096; rm -r /run/flannel'")
    daemon = node.flanneld(f"--nodes-file={nodes}").says("was cut short inside line 7")
    daemon.until(lambda: node.subnet_file.exists() and node.peers() == wanted)
    nodes.write_text(nodes.read_text() + "\n")  # So it was meant.
    daemon.until(lambda: node.peers() == entries(peer(2)))
