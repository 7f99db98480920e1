"""NATExceptions and TunnelSources, edited under a running daemon and running pods."""

import json

import pytest

from tests.support.calls import stock_conflist
from tests.support.hosts import DUAL_STACK, MIXED_NET_CONF, source_seen
from tests.support.tools import OUR_BIN


def project(directory, version, **keys):
    """As the kubelet updates a ConfigMap: a new folder, and a swap of the link to it."""
    (directory / version).mkdir(parents=True)
    (directory / version / "net-conf.json").write_text(json.dumps(MIXED_NET_CONF | keys))
    (directory / "..new").symlink_to(version)
    (directory / "..new").rename(directory / "..data")
    if not (path := directory / "net-conf.json").is_symlink():
        path.symlink_to("..data/net-conf.json")
    return f"--net-config-path={path}"


@pytest.fixture
def on_list(node, tmp_path):
    entry = {"name": "n1", "podCIDR": "10.244.1.0/24", "publicIP": node.address}
    (path := tmp_path / "nodes.yaml").write_text(json.dumps({"nodes": [entry]}))
    return f"--nodes-file={path}"


def running_pod(node):
    pod = node.pod("pod")
    pod.address = node.cnitool("add", stock_conflist(), pod).address()
    return pod


@pytest.mark.parametrize(
    ("flag", "nftables"),
    [("--ip-masq", False), ("--ip-masq", True), ("--ip-masq=false", False)],
    ids=["iptables", "nftables", "the pod's own"],
)
def test_a_running_pod_follows_the_config_map(node, outside, on_list, tmp_path, flag, nftables):
    def edit(version, *exceptions):
        return project(tmp_path / "cm", version, EnableNFTables=nftables, NATExceptions=exceptions)

    daemon = node.flanneld(on_list, flag, edit("1"), timer=False).ready()
    pod, lease = running_pod(node), node.subnet_file.read_text()
    assert source_seen(pod, outside) == node.address
    edit("2", "192.0.2.96/28", "192.0.2.100", "fd00::/8")
    daemon.until(lambda: source_seen(pod, outside) == pod.address, 10)
    edit("3", "192.0.2.0/28")
    daemon.until(lambda: source_seen(pod, outside) == node.address, 10)
    edit("4")
    daemon.until(lambda: "nat-exceptions" not in node.rules(), 10)
    assert node.subnet_file.read_text() == lease


def test_a_bad_edit_is_named_and_changes_nothing(node, outside, on_list, tmp_path):
    flag = project(tmp_path / "cm", "1", NATExceptions=["192.0.2.0/24"])
    daemon = node.flanneld(on_list, "--ip-masq", flag, "--iptables-resync=1").ready()
    pod = running_pod(node)
    project(tmp_path / "cm", "2", NATExceptions=["10.1.0.0/16", "192.0.2.0/33"])
    daemon.says("NATExceptions[1]: '192.0.2.0/33' is not")
    node.run("nft flush ruleset")
    daemon.until(lambda: "FLANNEL-POSTRTG" in node.rules() and "nat-exceptions" in node.rules())
    assert source_seen(pod, outside) == pod.address
    status = node.status()
    assert (status["ready"], status["settings"]["netConf"]["NATExceptions"]) == (
        True,
        ["192.0.2.0/24"],
    )
    assert "192.0.2.0/33" in status["settings"]["netConfProblem"]

    project(tmp_path / "cm", "3", TunnelSources=["203.0.113.0/24"], Backend={"Type": "host-gw"})
    daemon.says("take effect only when flanneld restarts")
    daemon.until(lambda: "203.0.113.0/24" in node.rules() and "nat-exc" not in node.rules())
    assert "flannel.4096" in node.links()


def test_the_etcd_key_is_followed_in_both_families_and_over_an_outage(etcd, node, outside):
    for host in (node, outside):
        host.add_ipv6()
    outside.run(f"ip route add {DUAL_STACK['IPv6Network']} via {node.addresses_by_family[6]}")
    etcd.configure(MIXED_NET_CONF | DUAL_STACK)
    daemon = node.flanneld(etcd.flag, "--ip-masq").ready()
    pod = node.pod("pod")
    ips = node.cnitool("add", stock_conflist(), pod).ok()["ips"]
    ipv4, ipv6 = (each["address"].partition("/")[0] for each in ips)
    etcd.configure(MIXED_NET_CONF | DUAL_STACK | {"NATExceptions": ["192.0.2.0/24"]})
    daemon.until(lambda: source_seen(pod, outside) == ipv4, 10)
    etcd.kill()
    etcd.start()
    etcd.configure(MIXED_NET_CONF | DUAL_STACK | {"NATExceptions": ["2001:db8::/64"]})
    daemon.until(lambda: source_seen(pod, outside) == node.address, 10)
    outside.address = outside.addresses_by_family[6]
    daemon.until(lambda: source_seen(pod, outside) == ipv6, 10)


def test_a_host_port_still_answers_its_own_pod(node, on_list):
    net_conf = MIXED_NET_CONF | {"NATExceptions": ["0.0.0.0/0"]}
    node.flanneld(on_list, "--ip-masq", net_conf=net_conf).ready()
    pod, mapping = node.pod("pod"), {"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}
    pod.address = node.cnitool("add", stock_conflist(), pod, {"portMappings": [mapping]}).address()
    assert source_seen(pod, pod, via=(node.address, 8080), port=80) == "10.244.1.1"


def test_the_flag_of_config_and_install_reaches_a_linux_pod(node, outside, on_list):
    command = [OUR_BIN / "pyflannel", "config", "--no-discovery", "--nat-exception=192.0.2.0/24"]
    net_conf = json.loads(node.text([*command, "--print=net-conf"]))
    node.flanneld(on_list, "--ip-masq", net_conf=net_conf).ready()
    pod = running_pod(node)
    assert source_seen(pod, outside) == pod.address
    refused = node.run([*command, "--preset=k3s"], check=False)
    assert (refused.returncode, b"--nat-exception" in refused.stderr) == (1, True)
