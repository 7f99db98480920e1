"""status, doctor and ipam on one shared cluster, which each test breaks and then mends."""

import base64
import json
import os
import shutil
import signal
import socket
import time
import zipfile
from contextlib import ExitStack, closing
from ipaddress import ip_network
from pathlib import Path

import pytest
from pyroute2.ethtool import Ethtool

from cni.ipam import store
from cni.ipam.locking import Layer
from flannel.policy import addresses
from flannel.policy.linux import LinuxEnforcer
from flannel.policy.model import CLOSED, OPEN, Wanted
from tests.support import calls
from tests.support.doctor import Report
from tests.support.hosts import DUAL_STACK, MIXED_NET_CONF, Host, end, run
from tests.support.kubernetes import PREFIX, annotations
from tests.support.tools import GO_PLUGINS, OUR_BIN, lacking, program

CONFLIST = calls.stock_conflist("1.0.0")
PLUGIN = CONFLIST["plugins"][0] | {"name": "cbr0", "cniVersion": "1.0.0"}
MAC = "02:00:00:00:00:09"
LONG_AGO = (0, 0)


class Lab:
    """n1 is the patient, and n2 its healthy peer. Each has a pod."""

    def __init__(self, cluster, directory, cleanup):
        self.cluster, self.bin_dir = cluster, directory / "bin"
        self.bin_dir.mkdir()
        for plugin in (
            OUR_BIN / "flannel",
            Path(program(GO_PLUGINS / "portmap")),
            GO_PLUGINS / "loopback",
        ):
            (self.bin_dir / plugin.name).symlink_to(plugin)
        self.kubernetes = ("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}")
        self.node, self.peer = (self.host(f"n{n}", 10 + n, directory, cleanup) for n in (1, 2))
        for number in (1, 2):
            cluster.add_node(f"n{number}", f"10.244.{number}.0/24")
        self.daemon, other = (
            h.flanneld(*self.kubernetes, "--ip-masq") for h in (self.node, self.peer)
        )
        for each in (self.daemon, other):
            each.ready().says("peers programmed: 1")
        self.pod, self.far_pod = self.node.pod("pod"), self.peer.attach("pod", PLUGIN)
        names = {"CNI_ARGS": "IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web"}
        paths = {"CNI_PATH": str(self.bin_dir), "NETCONFPATH": str(self.node.directory / "net.d")}
        self.node.run([program("cnitool"), "add", "cbr0", self.pod.netns], env=names | paths)
        self.store = self.node.directory / "lib/cni/networks/cbr0"
        self._entries = self.node.peers()

    @staticmethod
    def host(name, last_byte, directory, cleanup):
        host = Host(name, f"192.0.2.{last_byte}", directory / name)
        cleanup.enter_context(host.cleanup)
        host.run("sysctl -w net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1")
        (host.directory / "net.d/10-flannel.conflist").write_text(json.dumps(CONFLIST))
        return host

    def pyflannel(self, command, *flags, on=None, env=None):
        host = on or self.node
        where = [f"--conf-dir={host.directory}/net.d"]
        where += [f"--bin-dir={self.bin_dir}"] * (command == "doctor")
        done = host.run([OUR_BIN / "pyflannel", command, *where, *flags], check=False, env=env)
        assert b"Traceback" not in done.stderr, done.stderr.decode()
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    def doctor(self, *flags, **how):
        return Report(*self.pyflannel("doctor", "--json", *flags, **how)[:2])

    def json(self, command, *flags, **how):
        return json.loads(self.pyflannel(command, "--json", *flags, **how)[1])

    def recover(self):
        for node in self.cluster.request("GET", "/api/v1/nodes")["items"]:
            if node["metadata"]["name"] not in ("n1", "n2"):
                self.cluster.delete_node(node["metadata"]["name"])
        self.daemon.process.send_signal(signal.SIGCONT)
        self.daemon.until(self._is_whole)

    def _is_whole(self):
        counts = self.node.status()["peers"]
        is_alone = (counts["programmed"], counts["pending"], counts["faulty"]) == (1, 0, 0)
        return (
            is_alone and "flannel.4096" in self.node.links() and self.node.peers() == self._entries
        )

    def freeze(self):
        """Or the daemon would repair the fault before the doctor came."""
        self.daemon.process.send_signal(signal.SIGSTOP)


@pytest.fixture(scope="module")
def shared(running_cluster, tmp_path_factory):
    if not Path("/proc/sys/net/bridge").exists():
        lacking("br_netfilter")
    with ExitStack() as cleanup:
        cleanup.callback(running_cluster.request, "DELETE", "/api/v1/nodes")
        yield Lab(running_cluster, tmp_path_factory.mktemp("doctor"), cleanup)


@pytest.fixture
def lab(shared):
    with ExitStack() as shared.undo:
        yield shared
    shared.recover()


@pytest.fixture
def spare(lab, tmp_path):
    """A third host, for faults that cannot be mended."""
    return lab.host("n3", 13, tmp_path, lab.undo)


def change(lab, host, command, mend):
    host.run(command)
    lab.undo.callback(host.run, mend)


def write(lab, path, content):
    before = path.read_bytes() if path.exists() else None
    lab.undo.callback(lambda: path.write_bytes(before) if before else path.unlink(missing_ok=True))
    path.write_bytes(content.encode())


def filtering(lab, host, hook, rules, policy="accept"):
    chain = f"chain {hook} {{ type filter hook {hook} priority 0; policy {policy}; {rules}; }}; "
    change(lab, host, ["nft", f"table inet wall {{ {chain}}}"], "nft delete table inet wall")


def leak(lab, address, owner="gone\r\neth0"):
    write(lab, lab.store / address, owner)
    os.utime(lab.store / address, LONG_AGO)
    if owner.startswith("gone"):  # A pod's ADD made it.
        record = lab.store.parents[1] / "flannel" / owner.split()[0]
        write(lab, record, '{"name": "cbr0", "type": "bridge", "ipam": {"type": "host-local"}}')
        os.utime(record, LONG_AGO)


def alone(lab, host, *flags, peer="192.0.2.12", net_conf=None):
    """Starts its daemon on a list of nodes, out of the cluster's sight."""
    nodes = [
        {"name": host.name, "publicIP": host.address, "podCIDR": "10.244.3.0/24"},
        {"name": "other", "publicIP": peer, "podCIDR": "10.244.4.0/24"},
    ]
    (path := host.directory / "nodes.yaml").write_text(json.dumps({"nodes": nodes}))
    return host.flanneld(f"--nodes-file={path}", *flags, net_conf=net_conf).ready()


def listen_as_kube_proxy(lab):
    health = lab.undo.enter_context(lab.node.socket(socket.SOCK_STREAM))
    health.bind(("0.0.0.0", 10256))
    health.listen()


def create(lab, path, name, **fields):
    lab.cluster.request(
        "POST", path, {"metadata": {"name": name} | fields.pop("meta", {})} | fields
    )
    lab.undo.callback(lab.cluster.request, "DELETE", f"{path}/{name}")


# doctor


def test_a_healthy_node_passes_every_check_and_its_probe(lab):
    listen_as_kube_proxy(lab)
    report = lab.doctor("--probe", f"--kubeconfig={lab.cluster.admin_kubeconfig}")
    assert {each["verdict"] for each in report.findings} == {"ok"}, report.findings
    assert report.probes["n2"].items() >= {"largest": 1450, "target": "10.244.2.0"}.items()
    code, shown, _ = lab.pyflannel("doctor", "--probe", lab.far_pod.address)
    assert (code, "\033" in shown) == (0, False)
    row = next(line.split() for line in shown.splitlines() if line.startswith("n2 "))
    assert (row[1], row[4], row[-4:]) == ("192.0.2.12", "10.244.2.2", ["1450", "of", "1450", "ok"])


def test_peers_that_disagree_are_named(lab, tmp_path):
    other_backend = annotations("192.0.2.22", MAC) | {f"{PREFIX}backend-type": "wire\033[2Jguard"}
    lab.cluster.add_peer("old", "10.244.5.0/24", "192.0.2.21", MAC, vni=1)
    lab.cluster.add_node("wired", "10.244.6.0/24", other_backend)
    lab.cluster.add_peer("outside", "10.9.0.0/24", "192.0.2.23", MAC)
    lab.cluster.add_peer("overlaps", "10.244.1.0/25", "192.0.2.24", MAC)
    lab.cluster.add_peer("garbled", "10.244.8.0/24", "192.0.2.25", "zz")
    lab.cluster.add_node("new", "10.244.9.0/24")
    lab.daemon.until(lambda: lab.node.status()["peers"]["pending"] == 1)
    # With the store out of reach, the daemon's word is enough.
    (closed := tmp_path / "kubeconfig").write_text(
        lab.cluster.kubeconfig.read_text().replace(":6443", ":6444")
    )
    for report in (lab.doctor(), lab.doctor(f"--kubeconfig-file={closed}")):
        assert report.codes("fail") == ["peer-backend", "peer-vni", "peer-cidr", "peer-lease"]
        assert "old: its VNI is 1, and ours 4096" in report.said("fail", "peer-vni")
        assert "wired: its backend is 'wire" in report.said("fail", "peer-backend")
        assert "outside: its subnet 10.9.0.0/24 is outside" in report.said("fail", "peer-cidr")
        assert "overlaps: its subnet 10.244.1.0/25 overlaps" in report.said("fail", "peer-cidr")
        assert "garbled: " in report.said("fail", "peer-lease")
        assert "new" in report.said("warn", "peer-lease")
    assert "cannot list Nodes at" in report.said("not checked", "peer-entries")
    listed = {each["name"]: each["state"] for each in lab.json("status")["peerList"]}
    assert listed.items() >= {"n2": "programmed", "new": "pending", "old": "faulty"}.items()


def test_linux_defaults_fail_only_beside_a_windows_node(lab, spare):
    lab.cluster.add_node("n3", "10.244.3.0/24")
    defaults = {"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan"}}
    spare.flanneld(*lab.kubernetes, net_conf=defaults).ready()
    assert "no Windows node" in lab.doctor(on=spare).said("ok", "linux-defaults")
    lab.cluster.add_node("win1", "10.244.4.0/24")
    lab.cluster.patch_node("win1", {"metadata": {"labels": {"kubernetes.io/os": "windows"}}})
    report = lab.doctor(on=spare)
    assert report.codes("fail") == ["linux-defaults", "peer-vni"]
    assert "VNI 1 and port 8472, which Windows cannot: win1" in report.said(
        "fail", "linux-defaults"
    )


def test_the_reason_that_the_daemon_exited_comes_before_what_follows_from_it(lab, spare):
    lab.cluster.add_node("n3", "10.9.3.0/24")
    assert spare.flanneld(*lab.kubernetes).exit_code() == 1
    report = lab.doctor(on=spare)
    assert report.codes("fail")[:2] == ["lease", "daemon"]
    assert "10.9.3.0/24 is outside the Network 10.244.0.0/16" in report.said("fail", "lease")
    assert "not running: exited" in report.said("fail", "daemon")
    assert "no pod can start" in report.said("fail", "subnet-env")


def test_a_node_that_has_never_had_a_daemon(lab, spare):
    spare.run("sysctl -w net.ipv4.ip_forward=0 net.bridge.bridge-nf-call-iptables=0")
    report = lab.doctor("--probe", on=spare)
    assert report.codes("fail") == ["daemon", "subnet-env", "br-netfilter"]
    assert "no pod minds yet" in report.said("warn", "forwarding")
    assert "--kubeconfig-file" in report.said("not checked", "lease")
    assert {"peer-vni", "firewall", "probe"} <= set(report.codes("not checked"))


def test_beside_a_daemon_that_leaves_no_status(lab, spare):
    """As Go's does, whose net-conf.json is inside its container."""
    lab.cluster.add_node("n3", "10.244.3.0/24")
    daemon = spare.flanneld(*lab.kubernetes).ready()
    assert daemon.stop() == 0
    stopped = lab.doctor(on=spare)
    assert (stopped.exit_code, stopped.codes("warn")) == (0, ["daemon", "kube-proxy"])
    spare.subnet_file.with_name("subnet.status.json").unlink()
    report = lab.doctor("--probe", on=spare)
    assert (report.exit_code, report.probes["10.244.2.0/24"]["outcome"]) == (0, "ok")
    assert {"daemon", "peer-vni"} <= set(report.codes("not checked"))
    lab.cluster.add_peer("old", "10.244.5.0/24", "192.0.2.21", MAC, vni=1)
    assert "old: its VNI is 1" in lab.doctor(lab.kubernetes[1], on=spare).only_failure("peer-vni")


def test_the_wrong_interface(lab, spare):
    spare.run("ip link add eth1 up type bridge")
    spare.run("ip addr add 198.51.100.13/24 dev eth1")
    spare.address = "198.51.100.13"
    alone(lab, spare, "--iface=eth1")
    said = lab.doctor(on=spare).only_failure("interface")
    assert "uses eth1 (198.51.100.13), but the other nodes are reached over eth0" in said


def test_checksum_offload_is_named_where_it_does_harm(lab, spare):
    spare.address = "203.0.113.13"
    alone(lab, spare)
    report = lab.doctor(on=spare)
    assert (report.exit_code, "behind NAT" in report.said("warn", "checksum-offload")) == (0, True)
    with spare.entered(), Ethtool() as ethtool:
        features = ethtool.get_features("flannel.4096")
        features.features["tx-checksum-ip-generic"].enable = False
        ethtool.set_features("flannel.4096", features)
    assert "does not offload" in lab.doctor(on=spare).said("ok", "checksum-offload")


def test_what_the_daemon_has_not_repaired(lab):
    lab.freeze()
    node, mac = lab.node, lab.node.links()["flannel.4096"]["address"]
    change(
        lab,
        node,
        f"ip link set flannel.4096 address {MAC}",
        f"ip link set flannel.4096 address {mac}",
    )
    node.run("ip route del 10.244.2.0/24")
    node.run("ip route add 10.244.7.0/24 via 192.0.2.77")
    lab.undo.callback(node.run, "ip route del 10.244.7.0/24")
    rules = node.run("iptables-save -t nat").stdout
    node.run("iptables-restore", input=rules.replace(b"10.244.1.0/24", b"10.244.7.0/24"))
    lab.undo.callback(node.run, "iptables-restore", input=rules)
    report = lab.doctor()
    assert report.codes("fail") == ["device", "peer-entries", "masquerade"]
    assert f"has the MAC {MAC}, while peers send to {mac}" in report.said("fail", "device")
    assert "no path to n2 (10.244.2.0/24)" in report.said("fail", "peer-entries")
    assert "10.244.7.0/24" in report.said("warn", "peer-entries")


def test_a_stale_subnet_env(lab):
    lab.freeze()
    stale = calls.SUBNET_ENV.replace("10.244.1.1", "10.244.9.1").replace("1450", "1500")
    write(lab, lab.node.subnet_file, stale)
    said = lab.doctor().only_failure("subnet-env")
    assert "it has 10.244.9.0/24, and the lease 10.244.1.0/24" in said
    assert "the MTU 1500, and only 1450 fits" in said
    assert "10.244.9.0/24, and flannel.4096" in lab.doctor("--nodes-file=/absent").said(
        "fail", "subnet-env"
    )


def test_forwarding_and_br_netfilter(lab):
    for setting in ("net.ipv4.ip_forward", "net.bridge.bridge-nf-call-iptables"):
        change(lab, lab.node, f"sysctl -w {setting}=0", f"sysctl -w {setting}=1")
    report = lab.doctor()
    assert report.codes("fail") == ["forwarding", "br-netfilter"]
    assert "ip_forward is 0" in report.said("fail", "forwarding")


def test_a_closed_port_is_seen_in_the_rules_here_and_by_the_probe_from_there(lab):
    filtering(
        lab, lab.node, "input", "ct state established accept; ip protocol icmp accept", "drop"
    )
    said = lab.doctor().only_failure("firewall")
    assert "nftables inet wall input drops VXLAN (UDP 4789) coming in" in said
    report = lab.doctor("--probe", on=lab.peer)
    assert (
        "n1 at the node's address, but none through the tunnel (UDP 4789)"
        in report.only_failure("probe-blocked")
    )


def test_a_firewall_that_drops_forwarded_packets(lab):
    rule = "FORWARD -s 10.244.0.0/16 -j REJECT"
    change(lab, lab.node, f"{program('iptables')} -I {rule}", f"iptables -D {rule}")
    assert not lab.pod.pings(lab.far_pod.address)
    assert "FORWARD drops what is forwarded between pods" in lab.doctor().only_failure("firewall")


def test_the_probe_tells_a_small_mtu_from_silence_and_keeps_its_deadline(lab):
    run("ip link set n2 mtu 1400")
    lab.undo.callback(run, "ip link set n2 mtu 1500")
    lab.cluster.add_peer("down", "10.244.5.0/24", "192.0.2.21", MAC)
    lab.cluster.add_peer("win1", "10.244.6.0/24", "192.0.2.22", "00:15:5d:00:00:01")
    lab.daemon.until(lambda: lab.node.status()["peers"]["programmed"] == 3)
    began, report = time.monotonic(), lab.doctor("--probe")
    assert time.monotonic() - began < 15
    assert report.codes("fail") == ["probe-unreachable", "probe-mtu"]
    assert "no answer from down," in report.said("fail", "probe-unreachable")
    assert "win1" in report.said("warn", "probe-unreachable")
    largest = report.probes["n2"]["largest"]
    assert f"Backend.MTU to {largest + 50}" in report.said("fail", "probe-mtu")
    assert (lab.node.pings("10.244.2.0", largest), lab.node.pings("10.244.2.0", largest + 1)) == (
        True,
        False,
    )


def test_a_dual_stack_host_gw_pair_on_etcd(lab, etcd, tmp_path):
    etcd.configure({**MIXED_NET_CONF, **DUAL_STACK, "Backend": {"Type": "host-gw"}})
    hosts = [lab.host(f"n{number}", 10 + number, tmp_path, lab.undo) for number in (3, 4)]
    for host in hosts:
        host.add_ipv6()
    for host, daemon in [(host, host.flanneld(etcd.flag)) for host in hosts]:
        daemon.ready().until(lambda host=host: host.status()["peers"]["programmed"] == 1)
        host.attach("pod", PLUGIN)
    report = lab.doctor("--probe", on=hosts[0])
    assert {each["verdict"] for each in report.findings} == {"ok"}, report.findings
    assert [len(lab.json("status", on=hosts[0])[key]) for key in ("peerList", "pods")] == [2, 2]


def test_the_gateway_need_not_be_the_first_address(lab, spare):
    alone(lab, spare, "--ip-masq")
    plugin = PLUGIN | {"delegate": {}, "ipam": {"gateway": "10.244.3.254"}}
    assert [spare.attach(name, plugin).address for name in "ab"] == ["10.244.3.1", "10.244.3.2"]
    filtering(lab, spare, "output", "ip saddr 10.244.3.1 drop")  # The node has no such address.
    assert {"bridge", "pod", "firewall"} <= set((report := lab.doctor(on=spare)).codes("ok"))
    assert report.codes("fail") == []
    spare.run("sysctl -w net.ipv4.icmp_echo_ignore_all=1")
    said = lab.doctor(on=spare).said("not checked", "packet")
    assert "a (10.244.3.1)" in said.partition("to this node, since this node drops pings")[0]


def test_our_enforcer_excuses_a_lost_packet_only_for_an_isolated_pod(lab):
    def enforce(isolation):
        with lab.node.entered(), closing(LinuxEnforcer()) as enforcer:
            pods = {addresses.parse("10.244.1.2"): isolation}
            enforcer.apply(Wanted([ip_network("10.244.1.0/24")], pods, {}))

    for family in ("inet", "bridge"):
        lab.undo.callback(lab.node.run, f"nft delete table {family} pyflannel-policy")
    enforce(CLOSED)
    assert "a NetworkPolicy may forbid it" in lab.doctor().said("not checked", "packet")
    enforce(OPEN)
    filtering(lab, lab.node, "forward", "ip saddr 10.244.1.2 drop")
    assert "inet wall forward drops" in lab.doctor().only_failure("firewall")


def test_a_shadowing_config(lab):
    write(lab, lab.node.directory / "net.d/00-other.conf", '{"name": "x", "type": "bridge"}')
    report = lab.doctor()
    assert "00-other.conf wins" in report.only_failure("conflist-order")
    assert "plugin-missing" in report.codes("not checked")


@pytest.mark.parametrize(
    "multus",
    [
        {"type": "multus", "delegates": [CONFLIST]},
        {"type": "multus-shim", "clusterNetwork": "/host/etc/cni/net.d/10-flannel.conflist"},
    ],
)
def test_the_config_behind_multus_is_checked(lab, multus):
    (lab.bin_dir / multus["type"]).symlink_to(OUR_BIN / "flannel")
    lab.undo.callback((lab.bin_dir / multus["type"]).unlink)
    document = {"name": "multus-cni-network", "cniVersion": "1.0.0"} | multus
    write(lab, lab.node.directory / "net.d/00-multus.conf", json.dumps(document))
    report = lab.doctor()
    assert (report.exit_code, "bridge accepts it" in report.said("ok", "conflist")) == (0, True)
    assert "plugin-missing" in report.codes("ok")
    generated = lab.pyflannel("config", "--no-discovery", "--json", "--vni=4096")
    assert (generated[0], "00-multus.conf away" in generated[1]) == (0, False), generated


def test_what_is_missing_or_exposed_around_the_plugins(lab, tmp_path):
    for name in ("flannel", "portmap"):
        (tmp_path / name).symlink_to(lab.bin_dir / name)
    tmp_path.chmod(0o777)
    report = lab.doctor(f"--bin-dir={tmp_path}")
    assert f"anyone can write to {tmp_path}," in report.said("warn", "plugin-permissions")
    assert "lacks loopback" in report.said("warn", "loopback")
    assert "kube-proxy is not running" in report.said("warn", "kube-proxy")
    done = lab.node.run(
        [OUR_BIN / "pyflannel", "install", "--plugins-only", f"--bin-dir={tmp_path}"]
    )
    assert f"anyone can write to {tmp_path}," in done.stderr.decode()


def test_the_node_is_compared_with_the_cluster_or_not_checked(lab):
    system, changed = (
        "/api/v1/namespaces/kube-system",
        MIXED_NET_CONF | {"Network": "10.244.0.0/15"},
    )
    create(
        lab, f"{system}/configmaps", "kube-flannel-cfg", data={"net-conf.json": json.dumps(changed)}
    )
    service = {"clusterIP": "10.96.0.53", "ports": [{"port": 53}]}
    create(lab, f"{system}/services", "dns", meta={"labels": {"k8s-app": "kube-dns"}}, spec=service)
    policies = "/apis/networking.k8s.io/v1/namespaces/kube-system/networkpolicies"
    create(lab, policies, "deny", spec={"podSelector": {}})
    first = PLUGIN | {"delegate": PLUGIN["delegate"] | {"dns": {"nameservers": ["10.96.0.10"]}}}
    write(
        lab,
        lab.node.directory / "net.d/10-flannel.conflist",
        json.dumps(CONFLIST | {"plugins": [first]}),
    )
    assert {"config-map", "dns-address", "network-policies"} <= set(
        lab.doctor().codes("not checked")
    )
    report = lab.doctor(f"--kubeconfig={lab.cluster.admin_kubeconfig}")
    assert (
        "kube-flannel-cfg: Network is 10.244.0.0/15 there, and 10.244.0.0/16 here; run"
        in report.said("warn", "config-map")
    )
    assert "server 10.96.0.10, and the cluster 10.96.0.53" in report.said("warn", "dns-address")
    assert "enforces the NetworkPolicies kube-system/deny" in report.said(
        "warn", "network-policies"
    )


@pytest.mark.parametrize(
    ("kind", "named"),
    [
        ("id 4096", "vxlan.calico has our VNI 4096 and port 4789"),
        ("external", "vxlan.calico takes every VNI"),
    ],
)
def test_an_earlier_cnis_vxlan_device_is_named(lab, spare, kind, named):
    spare.run(f"ip link add vxlan.calico up type vxlan {kind} dstport 4789")
    lab.cluster.add_node("n3", "10.244.3.0/24")
    daemon = spare.flanneld(*lab.kubernetes).says(named)
    daemon.until(lambda: named in spare.status()["error"])
    assert named in lab.doctor(on=spare).findings[0]["cause"]


@pytest.mark.parametrize("address", ["192.0.2.99", "198.51.100.13"])
def test_a_box_whose_address_is_no_longer_its_entrys(lab, spare, address):
    daemon = alone(lab, spare)
    assert lab.pyflannel("status", on=spare)[0] == 0
    spare.run("ip -4 addr flush dev eth0")
    spare.run(f"ip addr add {address}/24 dev eth0")
    spare.run(f"ip route add default via {address.rpartition('.')[0]}.1")
    daemon.says(f"({address})")
    entry = f"the entry n3 in {spare.directory}/nodes.yaml has the publicIP 192.0.2.13"
    code, shown, _ = lab.pyflannel("status", on=spare)
    assert (code, f"{entry}, and this node has {address}" in shown) == (1, True), shown
    first = lab.doctor(on=spare).findings[0]
    assert (first["verdict"], entry in first["cause"]) == ("fail", True)


def test_wait_waits_for_our_daemon_and_not_for_gos_old_file(lab, spare):
    spare.write_subnet_env()
    waiting = spare.daemon([*spare.prefix, OUR_BIN / "pyflannel", "wait", "--timeout=60"], {})
    waiting.says("no flanneld is running")
    alone(lab, spare)
    assert waiting.says("ready: 10.244.3.0/24").exit_code() == 0


def test_a_missing_plugin_and_another_subnet_file(lab):
    first = PLUGIN | {"delegate": {"vlan": 7}, "subnetFile": "/run/other.env"}
    plugins = {"plugins": [first, {"type": "bandwidth"}]}
    write(lab, lab.node.directory / "net.d/10-flannel.conflist", json.dumps(CONFLIST | plugins))
    report = lab.doctor()
    assert "needs bridge, host-local, bandwidth, which" in report.said("fail", "plugin-missing")
    assert "the flannel plugin reads /run/other.env" in report.said("fail", "subnet-env")


def test_no_default_route_and_a_range_outside_the_network(lab):
    path, ipam = lab.node.directory / "net.d/10-flannel.conflist", {"type": "host-local"}
    write(lab, path, json.dumps(CONFLIST | {"plugins": [{"type": "flannel"}]}))
    assert "isDefaultGateway" in lab.doctor().said("warn", "default-route")
    alone = {"type": "win-overlay", "ipam": ipam | {"subnet": "10.9.0.0/24"}}
    path.write_text(json.dumps(CONFLIST | {"plugins": [alone]}))
    assert "10.9.0.0/24" in lab.doctor().said("fail", "ipam-range")


def test_an_overwritten_launcher(lab, tmp_path):
    lab.node.run([OUR_BIN / "pyflannel", "install", "--plugins-only", f"--bin-dir={tmp_path}"])
    for name in ("portmap", "host-local"):
        shutil.copy(GO_PLUGINS / name, tmp_path)
    report = lab.doctor(f"--bin-dir={tmp_path}")
    assert (report.exit_code, "our host-local" in report.said("warn", "launcher")) == (0, True)
    (tmp_path / "flannel").write_bytes(b"")
    assert "overwritten our flannel" in lab.doctor(f"--bin-dir={tmp_path}").said("fail", "launcher")


def test_a_pod_that_has_lost_its_nat_rules(lab):
    config = PLUGIN | {"delegate": {"ipMasq": True}}
    pod = lab.node.attach("translated", config)
    lab.undo.callback(lab.node.plugin, "DEL", config, pod)
    assert lab.doctor().exit_code == 0
    lab.freeze()
    lab.node.run("nft flush table inet pyflannel-pods")
    assert f"rules of translated ({pod.address}) are gone" in lab.doctor().only_failure("pod-rules")


def test_leaked_addresses_warn_until_they_fill_the_subnet(lab):
    leak(lab, "10.244.1.200")
    report = lab.doctor()
    assert (report.exit_code, "10.244.1.200" in report.said("warn", "leaked-addresses")) == (
        0,
        True,
    )
    for last_byte in {*range(3, 255)} - {200}:
        leak(lab, f"10.244.1.{last_byte}", f"gone{last_byte}\r\neth0")
    assert "10.244.1.0/24 is full" in lab.doctor().only_failure("leaked-addresses")
    for record in (lab.store.parents[1] / "flannel").glob("gone*"):
        record.unlink()
    assert "nothing shows who uses" in lab.doctor().only_failure("leaked-addresses")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--service-cidr=<ServiceCIDR>"], "--service-cidr: '<ServiceCIDR>' is not"),
        (["--probe", "192.0.2.1"], "'192.0.2.1' is no programmed peer, nor a pod on one"),
        (["--bundle=/run/flannel/subnet.env"], "subnet.env exists"),
    ],
)
def test_bad_input_is_refused_by_name(lab, flags, named):
    code, shown, said = lab.pyflannel("doctor", *flags)
    assert (code, shown, named in said) == (1, "", True), said


def test_the_bundle_has_the_evidence_and_no_credentials(lab, spare, tmp_path):
    kubeconfig = json.loads(lab.cluster.kubeconfig.read_text())
    user, token = kubeconfig["users"][0]["user"], lab.cluster.token()
    key = base64.b64decode(user["client-key-data"]).decode()
    kubeconfig["users"].append({"name": "other", "user": {"token": "opaque-t0ken-value"}})
    (path := spare.directory / "net.d/calico-kubeconfig").write_text(json.dumps(kubeconfig))
    (spare.directory / "net.d/20-other.conf").write_text(
        json.dumps({"type": "calico", "policy": {"k8s_auth": "n0-pattern", "password": 8675309}})
    )
    (spare.directory / "net.d/30-torn.json").write_text('{"secret": "t0rn-file')
    (log := spare.directory / "flanneld.log").write_text(
        f"sent {token}\n{key}\nrefused opaque-t0ken-value, policy-t0ken and etcd-pa55\n"
        "at https://me:url-pa55@192.0.2.1, joined by abcdef.0123456789abcdef, token=l00se\n"
    )
    lab.cluster.add_node("n3", "10.244.3.0/24")
    flags = ("--kube-subnet-mgr", f"--kubeconfig-file={path}", f"--log-file={log}")
    (other := tmp_path / "policy.conf").write_text("users: [{user: {token: policy-t0ken}}]")
    flags += (f"--network-policy-kubeconfig={other}",)
    daemon = spare.flanneld(*flags, "--etcd-password=etcd-pa55", "--etcd-endpoints=me:url-pa55@a")
    daemon.until(lambda: "INFO ready" in log.read_text())
    bundle = tmp_path / "bundle.zip"
    lab.doctor(f"--bundle={bundle}", on=spare, env={"FLANNELD_ETCD_PASSWORD": "etcd-pa55"})
    with zipfile.ZipFile(bundle) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    planted = [token, token.split(".")[1], user["client-key-data"][100:140], key.splitlines()[3]]
    planted += ["t0ken", "pa55", "n0-pattern", "8675309", "t0rn", "0123456789abcdef", "l00se"]
    assert [(name, each) for name in parts for each in planted if each in parts[name]] == []
    assert (bundle.stat().st_mode & 0o777, json.loads(parts["missing.json"])) == (0o600, {})
    assert json.loads(parts["cni-configs.json"])["10-flannel.conflist"] == CONFLIST
    assert json.loads(parts["status.json"])["peerList"][0]["name"] == "n1"
    assert ("10.244.2.0/24" in parts["routes.txt"], "INFO ready" in parts["flanneld.log"]) == (
        True,
        True,
    )


# status


def test_status_shows_the_lease_the_peers_and_the_pods(lab):
    code, shown, said = lab.pyflannel("status")
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert (code, said) == (0, "")
    assert {
        "flanneld ready",
        "subnet 10.244.1.0/24",
        "interface eth0 (192.0.2.11)",
        "backend vxlan, for 10.244.0.0/16: flannel.4096, VNI 4096, port 4789",
        "n2 10.244.2.0/24 192.0.2.12 programmed",
    } <= set(lines)
    assert lines[-1].startswith("shop/web 10.244.1.2 cnitool-")


def test_status_without_the_daemon_or_the_store(lab, spare):
    end(alone(lab, spare).process)
    assert lab.json("status", on=spare)["peerList"][0]["name"] == "other"
    (spare.directory / "nodes.yaml").unlink()
    status = lab.json("status", on=spare)
    assert (status["running"], status["lease"]["subnets"]) == (False, ["10.244.3.0/24"])
    assert [(p["subnet"], p["state"]) for p in status["peerList"]] == [
        ("10.244.4.0/24", "programmed")
    ]
    assert "nodes.yaml" in status["unknown"]["leases"]
    spare.subnet_file.with_name("subnet.status.json").write_text('{"peers": []}')
    code, shown, _ = lab.pyflannel("status", on=spare)
    assert (code, "peers: [] is not an object" in shown, "10.244.4.0/24" in shown) == (
        1,
        True,
        True,
    )


# ipam


def test_ipam_frees_what_has_leaked_and_nothing_else(lab):
    go_config = {"cniVersion": "1.0.0", "name": "cbr0", "type": "bridge"}
    go_config["ipam"] = {
        "type": "host-local",
        "subnet": "10.244.1.0/24",
        "rangeStart": "10.244.1.50",
    }
    go_pod = lab.node.pod("by-go")
    lab.node.plugin("ADD", go_config, go_pod, GO_PLUGINS).ok()
    lab.undo.callback(lab.node.plugin, "DEL", go_config, go_pod, GO_PLUGINS)
    leak(lab, "10.244.1.200")
    leak(lab, "10.244.1.201", "")
    leak(lab, "10.244.1.202", "kube-proxy\r\nsource-vip")
    leak(lab, "10.244.1.204", "by-hand\r\neth0")
    leak(lab, "10.244.1.203", "adding\r\neth0")
    (lab.store.parent / "macvlan").mkdir()
    lab.undo.callback(shutil.rmtree, lab.store.parent / "macvlan")
    leak(lab, "../macvlan/198.51.100.7", "elsewhere\r\nnet1")
    before = calls.reservations(lab.store)
    # As our flannel plugin holds it while Go's bridge plugin is at work.
    with store.attachment_lock(str(lab.store.parent), "cbr0", "adding", layer=Layer.DELEGATOR):
        assert {each["address"]: each["state"] for each in lab.json("ipam")["reservations"]} == {
            "10.244.1.2": "live",
            "10.244.1.50": "live",
            "10.244.1.200": "leaked",
            "10.244.1.201": "unknown",
            "10.244.1.202": "source VIP",
            "10.244.1.203": "in progress",
            "10.244.1.204": "unknown",
            "198.51.100.7": "unknown",
        }
        assert lab.pyflannel("ipam", "release", "--dry-run")[1].endswith("would release 1\n")
        assert calls.reservations(lab.store) == before
        freed = {each["address"] for each in lab.json("ipam", "release")["released"]}
    assert freed == before.keys() - calls.reservations(lab.store) == {"10.244.1.200"}
    assert not (lab.store.parents[1] / "flannel/gone").exists()
    assert lab.json("ipam", "release", "--network=macvlan") == {"released": []}
    assert (lab.store.parent / "macvlan/198.51.100.7").exists()


def test_ipam_judges_no_pod_from_another_network_namespace(lab):
    pod = lab.node.attach("uncached", PLUGIN)
    lab.undo.callback(lab.node.plugin, "DEL", PLUGIN, pod)
    listed = json.loads(lab.pod.run([OUR_BIN / "pyflannel", "ipam", "--json"]).stdout)
    assert {r["address"]: r["state"] for r in listed["reservations"]}[pod.address] == "unknown"


def test_ipam_spares_a_pod_whose_sandbox_has_taken_its_address(lab, spare):
    """As gVisor does. Go's bridge plugin gives the veth a name that tells nothing."""
    spare.write_subnet_env()
    ipam = {"type": "host-local", "subnet": "10.244.1.0/24"}
    config, pod = (
        {"cniVersion": "1.0.0", "name": "go", "type": "bridge", "ipam": ipam},
        spare.pod("p"),
    )
    spare.cnitool("add", config, pod).ok()
    pod.run("ip addr flush dev eth0")
    assert lab.json("ipam", "release", "--min-age=0", on=spare) == {"released": []}
    spare.run("ip netns del p")
    lab.daemon.until(lambda: len(spare.ip("link show type veth")) == 1)
    assert len(lab.json("ipam", "release", "--min-age=0", on=spare)["released"]) == 1
