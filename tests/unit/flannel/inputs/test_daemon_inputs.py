"""net-conf.json, the node list, and the kubeconfig."""

import json
from ipaddress import IPv4Address, IPv4Network

import pytest

from flannel.clients import kubeconfig
from flannel.errors import SetupError
from flannel.inputs.reading import load_json, reading
from flannel.model import netconf
from flannel.model.lease import Claim, Lease
from flannel.model.netconf.host_gw import HostGw
from flannel.model.netconf.vxlan import Vxlan
from flannel.stores import file
from tests.support.hosts import DUAL_STACK
from tests.support.tools import corpus_files
from tests.support.windows_node import OVERLAY

NETWORK = IPv4Network("10.244.0.0/16")
NODE = "nodes:\n- name: n1\n  publicIP: 192.0.2.11\n  podCIDR: 10.244.1.0/24\n"


@pytest.fixture
def saved(tmp_path):
    def save(content, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "input").write_text(text, encoding)
        return str(tmp_path / "input")

    return save


def kube_config(server):
    return {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": server}}],
        "users": [{"name": "u", "user": {"token": "s3cret"}}],
    }


def load(path, *, windows):
    with reading(path):
        return netconf.parse(load_json(path), windows=windows)


def net_conf(**backend):
    return {"Network": str(NETWORK), "Backend": {"Type": "vxlan", **backend}}


@pytest.mark.parametrize(
    ("backend", "windows", "expected"),
    [
        ({}, False, Vxlan(NETWORK, "flannel.1", 1, 0)),
        ({"Type": "VXLAN"}, True, Vxlan(NETWORK, "flannel.4096", 4096, 4789)),
        (
            {"vni": "4096", "port": 4789, "MTU": 9000},
            False,
            Vxlan(NETWORK, "flannel.4096", 4096, 4789, 9000),
        ),
        (
            {"Type": "host-gw", "DNSServerList": "10.96.0.10, 10.96.0.11"},
            True,
            HostGw(NETWORK, "cbr0", ("10.96.0.10", "10.96.0.11")),
        ),
        (
            {"GBP": True, "Learning": "true"},
            False,
            Vxlan(NETWORK, "flannel.1", 1, 0, gbp=True, learning=True),
        ),
        ({"name": "vxlan0"}, True, Vxlan(NETWORK, "vxlan0", 4096, 4789)),
    ],
)
def test_net_conf_defaults_are_upstreams_for_each_system(saved, backend, windows, expected):
    (loaded,) = load(saved(net_conf(**backend), "utf-16"), windows=windows)
    assert loaded == expected


@pytest.mark.parametrize(
    ("config", "windows", "problem"),
    [
        ('{"Network": "10.244.0.0/16",}', False, "not valid JSON.*line 1"),
        ({"Network": str(NETWORK)}, False, "Backend.Type: unset, which means udp"),
        (net_conf(Type="wireguard"), False, "'wireguard' is not supported"),
        (net_conf() | {"Network": "<ClusterCIDR>"}, False, "Network: '<ClusterCIDR>'"),
        (net_conf() | {"Network": "0.0.0.0/0"}, False, "Network: 0.0.0.0/0"),
        (net_conf() | {"EnableIPv6": True}, False, "IPv6Network is missing"),
        (net_conf() | {"EnableIPv4": False}, False, "EnableIPv6 is not true either"),
        (net_conf(VNI=10000) | DUAL_STACK, False, "flannel-v6.10000 is too long"),
        (net_conf(DirectRouting=True), True, "Backend.DirectRouting"),
        (net_conf(Port=70000), False, "Backend.Port: 70000"),
        (net_conf(MTU=100), False, "Backend.MTU: 100 leaves no room"),
        (net_conf(VNI=16000000), False, "too long"),
        (net_conf(VNI=1), True, 'not 1; give every node, Linux too, "VNI": 4096'),
        (net_conf(VNI=70000), True, "4096 to 65535"),
        (net_conf(Type="host-gw", DNSServerList="<dns>"), True, "DNSServerList: '<dns>'"),
        (net_conf(Port=8472), True, "only 4789"),
    ],
)
def test_a_bad_net_conf_names_the_file_and_the_field(saved, config, windows, problem):
    with pytest.raises(SetupError, match=f"input.*{problem}"):
        load(saved(config), windows=windows)


@pytest.mark.parametrize(
    ("line", "mac"),
    [
        ("", "0a:76:0a:f4:01:00"),
        ("  vtepMAC: 00-15-5D-AA-BB-01\n", "00:15:5d:aa:bb:01"),
        ("  VtepMac: 12:34:56:00:00:01\n", "12:34:56:00:00:01"),
    ],
)
def test_a_node_list_entry_becomes_a_lease(saved, line, mac):
    data = f'{{"VNI":4096,"VtepMAC":"{mac}"}}'
    lease = Lease(
        Claim(IPv4Network("10.244.1.0/24"), IPv4Address("192.0.2.11"), data), backend_type="vxlan"
    )
    assert file.load(saved(NODE + line, "utf-8-sig"), OVERLAY) == {"n1": lease}


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "nodes is missing"),
        (NODE + "  - oops", "not valid YAML at line 5"),
        (NODE + NODE.removeprefix("nodes:\n"), r"nodes\[1\].name: 'n1' is listed twice"),
        (NODE + "  mac: 02:00:00:00:00:01", "'mac' is not one of"),
        (NODE + "  vtepMAC: ff:ff:ff:ff:ff:ff", "not a unicast MAC"),
        (NODE.replace("1.0/24", "1.1/24"), r"nodes\[0\].podCIDR: .* host bits"),
        (NODE.replace("192.0.2.11", "fd00::1"), "not an IPv4 address"),
        (NODE.replace("n1", "n2"), "does not list this node, 'n1'"),
    ],
)
def test_a_bad_node_list_names_the_file_and_the_field(saved, content, problem):
    with pytest.raises(SetupError, match=f"input.*{problem}"):
        file.FileStore(saved(content), "n1", OVERLAY).listing()


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("", "'clusters' is missing"),
        ("expires: 2024-13-45", "not valid YAML"),
        (kube_config("192.0.2.1:6443"), "not a URL like"),
        (kube_config("https://a..b"), "not a URL like"),
        ("clusters: []", "'contexts' is missing"),
        ('token: "s3cret\n', "not valid YAML"),
        ("clusters: []\ncontexts: []\ncurrent-context: prod", "'prod' not found"),
    ],
)
def test_a_bad_kubeconfig_is_named_and_never_quoted(saved, content, problem):
    with pytest.raises(SetupError, match=f"input.*{problem}") as caught:
        kubeconfig.connect(saved(content))
    assert "s3cret" not in str(caught.value)


def test_in_a_dual_stack_cluster_a_windows_node_is_ipv4(saved):
    path = saved(net_conf() | DUAL_STACK)
    assert [each.name for each in load(path, windows=False)] == ["flannel.1", "flannel-v6.1"]
    assert [each.network for each in load(path, windows=True)] == [NETWORK]


@pytest.mark.parametrize("path", corpus_files("configs/*.net-conf.json"))
def test_shipped_net_confs_load(path):
    (config,) = load(str(path), windows="linux" not in path.name)
    assert f'"{config.network}"' in path.read_text()
    assert f'"{config.backend}"' in path.read_text()
