"""pyflannel config against a real API server, and what it writes under real packets."""

import itertools
import json

import pytest
import yaml

from flannel.clients import kubeconfig
from flannel.tools.config import conf_dir, discover
from tests.support.calls import stock_conflist
from tests.support.hosts import LAN_ADDRESS, MIXED_NET_CONF, run, source_seen
from tests.support.tools import GO_PLUGINS, OUR_BIN, program

SYSTEM = "/api/v1/namespaces/kube-system"
NET_CONF = "/etc/kube-flannel/net-conf.json"
CONFLIST = "/etc/cni/net.d/10-flannel.conflist"
LINUX_DEFAULT = {"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan"}}


def config(host, *flags):
    done = host.run([OUR_BIN / "pyflannel", "config", "--json", *flags], check=False)
    return json.loads(done.stdout) if done.returncode == 0 else done.stderr.decode()


@pytest.fixture
def create(cluster):
    """Makes an object in kube-system for the length of the test."""
    made = []

    def call(kind, name, labels=None, **fields):
        cluster.request(
            "POST", f"{SYSTEM}/{kind}", {"metadata": {"name": name, "labels": labels}, **fields}
        )
        made.append(f"{SYSTEM}/{kind}/{name}")

    yield call
    for path in made:
        cluster.request("DELETE", path)


def test_generated_configs_join_two_nodes_pods(cluster, make_host):
    pods = []
    for number in (1, 2):
        host = make_host(f"n{number}", 10 + number)
        cluster.add_node(name := f"i-0a{number}", f"10.244.{number}.0/24")
        addresses = [{"type": "InternalIP", "address": host.address}]
        node = cluster.node(name) | {"status": {"addresses": addresses}}
        cluster.request("PUT", f"/api/v1/nodes/{name}/status", node)
        made = config(host, f"--kubeconfig={cluster.kubeconfig}")
        assert f"from the Node with this address: --node-name={name}" in made["notes"]
        flags = [each for each in made["daemon_flags"] if NET_CONF not in each]
        daemon = host.flanneld(*flags, net_conf=json.loads(made["files"][NET_CONF])).ready()
        pods.append(pod := host.pod("pod"))
        pod.address = host.cnitool("add", json.loads(made["files"][CONFLIST]), pod).address()
    daemon.until(lambda: pods[0].pings(pods[1].address, 1450))
    assert source_seen(*pods) == "10.244.1.2"
    assert pods[1].pings(LAN_ADDRESS)


def test_a_kubeadm_clusters_settings_are_discovered(cluster, node, create):
    networking = {"podSubnet": "10.32.0.0/12", "dnsDomain": "corp.example"}
    content = yaml.safe_dump({"networking": networking})
    create("configmaps", "kubeadm-config", data={"ClusterConfiguration": content})
    spec = {"clusterIP": "10.96.0.53", "ports": [{"port": 53}]}
    create("services", "kube-dns", {"k8s-app": "kube-dns"}, spec=spec)
    made = config(node, "--os=windows", f"--kubeconfig={cluster.admin_kubeconfig}")
    assert made["notes"][:3] == [
        "from the ConfigMap kube-system/kubeadm-config: "
        "--cluster-cidr=10.32.0.0/12 --domain=corp.example",
        "from the cluster's ServiceCIDRs: --service-cidr=10.96.0.0/16",
        "from the defaults: --backend=vxlan --vni=4096 --port=4789 --cni-version=1.0.0",
    ]
    conflist = json.loads(made["files"][r"C:\etc\cni\net.d\10-flannel.conflist"])
    delegate = conflist["plugins"][0]["delegate"]
    assert delegate["dns"]["nameservers"] == ["10.96.0.53"]
    assert delegate["policies"][0]["value"]["Settings"]["Exceptions"] == [
        "10.32.0.0/12",
        "10.96.0.0/16",
    ]


def test_the_pod_range_is_found_in_the_control_planes_flags(cluster, node, create):
    def network(credentials):
        made = config(node, "--preset=k3s", "--os=linux", f"--kubeconfig={credentials}")
        return json.loads(made["files"][NET_CONF])["Network"]

    arguments = json.dumps(["server", "--cluster-cidr", "10.50.0.0/16"])
    cluster.add_node("server", "10.50.0.0/24", {"k3s.io/node-args": arguments})
    assert network(cluster.kubeconfig) == "10.50.0.0/16"
    container = {"name": "c", "image": "c", "args": ["--cluster-cidr=10.48.0.0/14"]}
    labels = {"k8s-app": "kube-controller-manager"}
    create("pods", "manager", labels, spec={"containers": [container]})
    assert network(cluster.admin_kubeconfig) == "10.48.0.0/14"


def test_the_clusters_own_net_conf_is_kept_and_windows_told_why_it_cannot_join(
    cluster, node, create
):
    theirs = {"Network": "10.244.0.0/16", "Backend": {"type": "vxlan", "MTU": 1400}}
    create("configmaps", "kube-flannel-cfg", data={"net-conf.json": json.dumps(theirs)})
    admin = f"--kubeconfig={cluster.admin_kubeconfig}"
    kept = json.loads(config(node, admin)["files"][NET_CONF])["Backend"]
    assert kept == {"Type": "vxlan", "VNI": 1, "Port": 8472, "MTU": 1400}
    refusal = config(node, admin, "--os=windows")
    assert "not 1" in refusal
    assert "from the ConfigMap kube-system/kube-flannel-cfg" in refusal


def test_with_flannels_own_role_the_nodes_still_correct_a_wrong_guess(cluster, node):
    cluster.add_peer("n2", "10.32.2.0/24", "192.0.2.12", "02:00:00:00:00:02", vni=1)
    ours = f"--kubeconfig={cluster.kubeconfig}"
    assert "10.244.0.0/16 lacks 10.32.2.0/24, the podCIDR of the Node n2" in config(node, ours)
    notes = config(node, ours, "--cluster-cidr=10.32.0.0/16")["notes"]
    assert "from the Node n2: --backend=vxlan --vni=1" in notes
    assert "from the kubeadm preset, unconfirmed: --service-cidr=10.96.0.0/12" in notes


def test_the_service_range_is_known_only_to_those_who_may_list_it(cluster):
    for credentials, expected in [
        (cluster.admin_kubeconfig, ["10.96.0.0/16"]),
        (cluster.kubeconfig, []),
    ]:
        with kubeconfig.connect(str(credentials)) as api:
            assert list(map(str, discover.service_cidrs(api))) == expected


def test_a_cluster_that_refuses_us_is_an_error_unless_discovery_is_off(cluster, node, tmp_path):
    content = cluster.admin_kubeconfig.read_text().replace('"admin"', '"expired"')
    (path := tmp_path / "kubeconfig").write_text(content)
    assert "401 Unauthorized; to go on without it" in config(node, f"--kubeconfig={path}")
    made = config(node, f"--kubeconfig={path}", "--no-discovery")
    assert f"--kubeconfig-file={path}" in made["daemon_flags"]


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("10.conflist", "", ""),
        ("10.conflist", '"type"', '"Type"'),
        ("10.conflist", "{", "\ufeff{"),
        ("10.conflist", " ", "\u00a0"),
        ("10.conflist", '"plugins"', '"Plugins"'),
        ("10.conflist", '"name"', '"Name"'),
        ("10.conf", "", ""),
    ],
)
def test_we_call_a_file_unloadable_just_when_the_cni_library_does(node, name, old, new):
    path = node.directory / "net.d" / name
    path.write_text(json.dumps(stock_conflist()).replace(old, new, 1))
    env = {"CNI_PATH": f"{OUR_BIN}:{GO_PLUGINS}", "NETCONFPATH": str(path.parent)}
    command = [*node.prefix, program("cnitool"), "del", "cbr0", node.pod("pod").netns]
    is_refused = run(command, env=env, check=False).returncode != 0
    assert bool(conf_dir.check_loadable(str(path))) == is_refused


def test_a_cluster_moves_from_vni_1_to_4096_a_node_at_a_time(cluster, make_host):
    """The steps of docs/migrating.md."""

    def unreachable():
        pairs = itertools.permutations(pods, 2)
        return [(a.address, b.address) for a, b in pairs if not a.pings(b.address, 1450)]

    hosts = [make_host(f"n{number}", 10 + number) for number in (1, 2, 3)]
    for number, host in enumerate(hosts, 1):
        cluster.add_node(host.name, f"10.244.{number}.0/24")
    flags = ("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}", "--ip-masq")
    daemons = [host.flanneld(*flags, net_conf=LINUX_DEFAULT) for host in hosts]
    for daemon in daemons:
        daemon.ready().says("peers programmed: 2")
    pods = [host.attach("pod", stock_conflist()["plugins"][0] | {"name": "cbr0"}) for host in hosts]
    for host, daemon in zip(hosts, daemons, strict=True):
        made = config(
            host, f"--kubeconfig={cluster.kubeconfig}", "--vni=4096", f"--node-name={host.name}"
        )
        assert json.loads(made["files"][NET_CONF]) == MIXED_NET_CONF
        daemon.stop()
        moved = host.flanneld(*flags, net_conf=MIXED_NET_CONF).ready()
        assert unreachable() == []
    moved.until(lambda: all(len(host.peers()[0]) == 2 for host in hosts))
    moved.until(lambda: all("flannel.1" not in host.links() for host in hosts))
    assert unreachable() == []
