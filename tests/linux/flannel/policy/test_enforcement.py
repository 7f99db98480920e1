"""Two dual-stack nodes on a real API server. flanneld enforces on one, and `serve` on the other."""

import json
import socket
import struct
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.support.hosts import DUAL_STACK, MIXED_NET_CONF, Host, end, run, source_seen
from tests.support.policy_cases import BOTH, CASES, blocks, egress, ingress, labels, peer
from tests.support.policy_lab import KEYS, PORTS, Lab, Probe, reader_kubeconfig
from tests.support.tools import GO_PLUGINS, OUR_BIN, eventually, program

CONFIG = {
    "cniVersion": "1.0.0",
    "name": "cbr0",
    "type": "flannel",
    "delegate": {"isDefaultGateway": True, "hairpinMode": True},
}
TABLE = "inet pyflannel-policy"
DENY_X = {"x/deny": {"podSelector": {}, "policyTypes": BOTH}}
ONLY_B = {"x/p": ingress(None, {"from": [peer(labels(pod="b"), {})]})}
SLICES = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"


def only_b(probe):
    return probe.server[0] != "x" or probe.client[2] == "b"


class TwoNodes(Lab):
    def build(self, directory, launchers):
        self.reader, self.enforcers = reader_kubeconfig(self.cluster, directory), {}
        self.callback(self.cluster.request, "DELETE", "/api/v1/nodes")
        self.one, self.two, self.outside = (
            self.enter_host(Host(name, f"192.0.2.{last}", directory / name))
            for name, last in (("pol1", 31), ("pol2", 32), ("pol-out", 33))
        )
        for number, node in enumerate((self.one, self.two), 1):
            node.add_ipv6()
            node.bin, cidrs = launchers, [f"10.244.{number}.0/24", f"fd00:10:244:{number}::/64"]
            self.cluster.add_node(node.name, cidrs[0], cidrs=cidrs)
        plain = self.flanneld(self.two)
        self.start(self.one).says("peers programmed: 1")
        self.start(self.two)
        plain.ready()
        for index, key in enumerate(KEYS):
            self.report(key, self.add(key, (self.one, self.two)[index % 2]))
        self.listen("node", self.one, [self.one.address, "10.244.1.1"])
        self.listen("outside", self.outside, [self.outside.address])

    def enter_host(self, host):
        self.enter_context(host.cleanup)
        return host

    def flanneld(self, node, *flags):
        store = ("--kube-subnet-mgr", f"--kubeconfig-file={self.cluster.kubeconfig}", "--ip-masq")
        return node.flanneld(*store, *flags, net_conf=MIXED_NET_CONF | DUAL_STACK)

    def launch(self, node):
        if node is self.one:
            flags = ("--network-policy", f"--network-policy-kubeconfig={self.reader}")
            self.enforcers[node] = self.flanneld(node, *flags)
        else:
            serve = [
                OUR_BIN / "pyflannel",
                "serve",
                "--network-policy",
                f"--kubeconfig={self.reader}",
            ]
            self.enforcers[node] = node.daemon([*node.prefix, *serve], {"NODE_NAME": node.name})
        return self.enforcers[node]

    def start(self, node):
        return self.launch(node).says("enforcing NetworkPolicy")

    def add(self, key, node, config=CONFIG):
        pod = node.pod(key.replace("/", "-"))
        result = node.plugin("ADD", config, pod, CNI_ARGS=self.create(key, node.name)).ok()
        self.listen(key, pod, [each["address"].split("/")[0] for each in result["ips"]])
        return self.addresses[key]

    def remove(self, key, node, config=CONFIG):
        node.plugin("DEL", config, self.pods[key]).ok()
        self.delete(key)
        node.run(f"ip netns del {self.pods[key].name}")

    def connects(self, client, server, **via):
        return len(self.reached({Probe(client, server, *port) for port in PORTS}, via)) == len(
            PORTS
        )

    def any_of(self, *pairs):
        return self.reached({Probe(*pair, *port) for pair in pairs for port in PORTS})

    def explain(self, *arguments):
        kubeconfig = f"--kubeconfig={self.cluster.admin_kubeconfig}"
        done = run([OUR_BIN / "pyflannel", "explain", kubeconfig, *arguments], check=False)
        return done.returncode, (done.stdout or done.stderr).decode()


@pytest.fixture(scope="module")
def built(running_cluster, launchers, tmp_path_factory):
    with TwoNodes(running_cluster) as lab:
        lab.build(tmp_path_factory.mktemp("policy"), launchers)
        yield lab


@pytest.fixture
def lab(built):
    yield built
    built.set_policies({})
    built.assert_table(lambda probe: True)
    assert not [each.log() for each in built.enforcers.values() if "Traceback" in each.log()]


@pytest.fixture(scope="module")
def services(built):
    """A Service for each pod, under a real kube-proxy on both nodes."""
    cluster, vips = built.cluster, {key: f"10.96.7.{n}" for n, key in enumerate(KEYS, 1)}
    ports = [{"name": f"{p.lower()}{n}", "protocol": p, "port": n} for p, n in PORTS]
    with ExitStack() as stack:
        for key, vip in vips.items():
            name, path = key.replace("/", "-"), "/api/v1/namespaces/default/services"
            service = {"metadata": {"name": name}, "spec": {"clusterIP": vip, "ports": ports}}
            cluster.request("POST", path, service)
            stack.callback(cluster.request, "DELETE", f"{path}/{name}")
            metadata = {"name": name, "labels": {"kubernetes.io/service-name": name}}
            node = (built.one, built.two)[KEYS.index(key) % 2].name
            endpoints = [{"addresses": built.addresses[key][:1], "nodeName": node}]
            endpoint_slice = {"addressType": "IPv4", "endpoints": endpoints, "ports": ports}
            cluster.request("POST", SLICES, {"metadata": metadata, **endpoint_slice})
            stack.callback(cluster.request, "DELETE", f"{SLICES}/{name}")
        for node in (built.one, built.two):
            status = {"status": {"addresses": [{"type": "InternalIP", "address": node.address}]}}
            merge = {"Content-Type": "application/merge-patch+json"}
            cluster.request("PATCH", f"/api/v1/nodes/{node.name}/status", status, headers=merge)
            # The two zeros leave the machine's conntrack limit and this process's OOM score alone.
            flags = [
                "--conntrack-max-per-core=0",
                "--oom-score-adj=0",
                "--cluster-cidr=10.244.0.0/16",
            ]
            flags += [
                f"--kubeconfig={cluster.admin_kubeconfig}",
                f"--hostname-override={node.name}",
            ]
            proxy = node.daemon([*node.prefix, program("kube-proxy"), *flags], {})
            stack.callback(end, proxy.process)
        built.assert_table(lambda probe: True, vips, seconds=60)
        yield vips


@pytest.mark.parametrize("case", CASES)
def test_the_table_is_right_by_ipv4_by_ipv6_and_through_services(lab, services, case):
    for is_allowed in CASES[case](lab):
        for via in (None, {key: lab.addresses[key][1] for key in KEYS}, services):
            lab.assert_table(is_allowed, via)


def test_its_node_reaches_a_closed_pod_and_the_pod_reaches_only_what_a_rule_names(lab):
    lab.set_policies(DENY_X)
    eventually(lambda: not lab.any_of(("x/a", "node"), ("x/a", "outside"), ("node", "x/b")))
    assert lab.connects("node", "x/a")
    assert not lab.connects("x/a", "node", node="10.244.1.1")
    assert lab.connects("node", "node", node="10.244.1.1")
    assert lab.connects("y/b", "node")
    lab.set_policies(DENY_X | {"x/out": egress("a", {"to": blocks(lab, "node")})})
    eventually(lambda: lab.connects("x/a", "node"))
    assert not lab.any_of(("x/a", "outside"), ("x/c", "node"))


def test_a_host_port_is_judged_by_the_client_and_the_pods_port(lab):
    mapping = {"hostPort": 8080, "containerPort": 90, "protocol": "tcp"}
    pod = lab.one.pod("mapped")
    config = {"cniVersion": "1.0.0", "name": "cbr0", "type": "portmap"}
    result = lab.one.plugin("ADD", CONFIG, pod, CNI_ARGS=lab.create("x/mapped", "pol1")).ok()
    pod.address = result["ips"][0]["address"].split("/")[0]
    config |= {"prevResult": result, "runtimeConfig": {"portMappings": [mapping]}}
    lab.one.plugin("ADD", config, pod, directory=GO_PLUGINS).ok()

    def is_reached():
        try:
            return source_seen(lab.outside, pod, via=(lab.one.address, 8080), port=90)
        except TimeoutError:
            return False

    allowed = {"from": blocks(lab, "outside"), "ports": [{"port": 90}]}
    lab.set_policies({"x/p": ingress(None, allowed)})
    eventually(lambda: not lab.any_of(("y/b", "x/a")))
    assert is_reached() == lab.outside.address
    lab.set_policies({"x/p": ingress(None, {"ports": [{"port": 8080}, {"port": 80}]})})
    eventually(lambda: lab.any_of(("y/b", "x/a")))
    assert not is_reached()


def sctp_init(port):
    """A whole first packet, since kube-proxy drops what conntrack finds invalid."""
    header = struct.pack("!HHI", 5000, port, 0)
    chunk, crc = struct.pack("!BBHIIHHI", 1, 0, 20, 7, 1500, 1, 1, 0), 0xFFFFFFFF
    for byte in header + bytes(4) + chunk:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return header + struct.pack("<I", crc ^ 0xFFFFFFFF) + chunk


def test_sctp_is_told_from_tcp(lab):
    def arrives(port):
        with ExitStack() as stack:
            with lab.pods["x/a"].entered():
                server = stack.enter_context(socket.socket(type=socket.SOCK_RAW, proto=132))
            with lab.pods["x/b"].entered():
                client = stack.enter_context(socket.socket(type=socket.SOCK_RAW, proto=132))
            client.sendto(sctp_init(port), (lab.addresses["x/a"][0], 0))
            server.settimeout(0.3)
            try:
                return bool(server.recv(100))
            except TimeoutError:
                return False

    ports = [{"port": 90, "protocol": "SCTP"}, {"port": 91}]
    lab.set_policies({"x/p": ingress("a", {"ports": ports})})
    eventually(lambda: not lab.any_of(("x/b", "x/a")))
    assert (arrives(90), arrives(91)) == (True, False)


@contextmanager
def flooded(lab, pod):
    """While y/b sends to every address that a new pod might get, that pod must hear nothing."""
    is_done, sent = threading.Event(), []

    def flood():
        while not is_done.wait(0.002) and len(sent) < 30_000:
            for last in range(2, 24):
                with suppress(OSError):
                    sender.sendto(b"hi", (f"10.244.1.{last}", 90))
            sent.append(1)

    with lab.pods["y/b"].socket(socket.SOCK_DGRAM) as sender, pod.socket(socket.SOCK_DGRAM) as ear:
        sender.setblocking(False)
        ear.bind(("", 90))
        thread = threading.Thread(target=flood)
        thread.start()
        try:
            yield ear
        finally:
            is_done.set()
            thread.join()


def test_a_new_pod_under_default_deny_is_never_open_also_while_the_daemon_restarts(lab):
    node = lab.one
    lab.set_policies(DENY_X)
    eventually(lambda: not lab.any_of(("y/b", "x/a")))
    # An open pod had the address, and both the API server and the node's rules still say so.
    (address, _) = lab.add("y/old", node)
    lab.report("y/old", lab.addresses["y/old"])
    pod, args = node.pod("new"), f"{lab.create('x/new', node.name)};IP={address}"
    with flooded(lab, pod) as ear:
        end(lab.enforcers[node].process)
        node.plugin("DEL", CONFIG, lab.pods["y/old"]).ok()
        assert "does not answer" in node.plugin("ADD", CONFIG, pod, CNI_ARGS=args).error(11)
        assert "eth0" not in pod.links()
        lab.launch(node)
        added = eventually(
            lambda: (a := node.plugin("ADD", CONFIG, pod, CNI_ARGS=args)) and not a[0] and a
        )
        assert added.address() == address
        lab.listen("x/new", pod, [address])
        pairs = [("x/new", "y/b"), ("x/new", "y/a"), ("y/a", "x/new"), ("x/new", "node")]
        assert not lab.any_of(*pairs)
        for stop in (lambda daemon: daemon.stop(), lambda daemon: end(daemon.process)):
            stop(lab.enforcers[node])
            daemon = lab.launch(node)
            while "enforcing NetworkPolicy" not in daemon.log():
                assert not lab.any_of(*pairs)
                assert daemon.process.poll() is None
        assert not lab.any_of(*pairs)
        ear.settimeout(0.1)
        with pytest.raises(TimeoutError):
            ear.recv(2)
        # The same ear does hear, and the Pod's status still has no address.
        lab.set_policies({})
        ear.settimeout(20)
        assert ear.recv(2) == b"hi"
    lab.delete("y/old")
    lab.remove("x/new", node)


@pytest.mark.parametrize(
    "delegate", [{}, {"promiscMode": True, "hairpinMode": False}], ids=["ours", "Go's bridge"]
)
def test_a_new_pod_has_what_it_is_allowed_as_soon_as_add_returns(lab, delegate):
    config = CONFIG | {"delegate": CONFIG["delegate"] | delegate}
    lab.set_policies({"x/p": ingress(None, {"from": [peer({})]})})
    eventually(lambda: not lab.any_of(("y/a", "x/b")))
    lab.add("x/new", lab.two, config)
    assert lab.connects("x/b", "x/new")
    assert lab.connects("x/new", "x/b")
    assert not lab.any_of(("y/a", "x/new"))
    lab.remove("x/new", lab.two, config)
    records = lab.two.directory / "run/flannel/subnet.policy"
    eventually(lambda: not list(records.glob("x-new*")))


def test_add_waits_for_its_own_pod_and_not_for_a_container_that_is_no_pod(lab):
    node, pod = lab.two, lab.two.pod("stranger")
    elsewhere = lab.create("x/stranger", "pol1")
    assert "is on the node pol1" in node.plugin("ADD", CONFIG, pod, CNI_ARGS=elsewhere).error(11)
    assert "stranger" not in node.reservations().values()
    lab.delete("x/stranger")
    lab.listen("stranger", pod, [node.plugin("ADD", CONFIG, pod).address()])
    assert lab.connects("stranger", "x/b")
    node.plugin("DEL", CONFIG, pod).ok()


def test_an_update_that_changes_no_verdict_writes_nothing(lab):
    lab.set_policies(ONLY_B)
    lab.assert_table(only_b)
    monitor = lab.two.daemon([*lab.two.prefix, "stdbuf", "-oL", "nft", "monitor"], {})
    mark = "add table inet sign; delete table inet sign"
    monitor.until(lambda: lab.two.run(["nft", mark]) and "sign" in monitor.log())
    for key in KEYS:
        lab.label(key, idle="yes")
    lab.label("y", idle="yes")
    lab.label("z/a", pod="b")  # This one comes last, and changes one element in each family.
    monitor.until(lambda: monitor.log().count("pyflannel-policy") >= 2)
    writes = [line for line in monitor.log().splitlines() if "pyflannel-policy" in line]
    assert [line.split()[:2] + line.split()[-2:-1] for line in writes] == [
        ["add", "element", address] for address in lab.addresses["z/a"]
    ]
    end(monitor.process)
    lab.label("z/a", pod="a")


def test_drift_is_repaired(lab):
    lab.set_policies(ONLY_B)
    lab.assert_table(only_b)
    group = next(
        w for w in lab.one.text(f"nft list table {TABLE}").split() if w.startswith("peers4")
    )
    for damage in (
        f"delete table {TABLE}",
        f"insert rule {TABLE} forward accept",
        f"add table {TABLE} {{ flags dormant; }}",
        f"add element {TABLE} {group} {{ {lab.addresses['y/a'][0]} }}",
    ):
        repairs = lab.enforcers[lab.one].log().count("repairing")
        lab.one.run(["nft", damage])
        lab.assert_table(only_b)
        assert lab.enforcers[lab.one].log().count("repairing") == repairs + 1


def test_the_rules_stay_through_a_restart_during_an_outage(lab):
    lab.set_policies(ONLY_B)
    lab.assert_table(only_b)
    pod, args = lab.two.pod("late"), lab.create("x/late", "pol2")
    lab.two.run("ip route add prohibit 192.0.2.1/32")
    try:
        assert lab.enforcers[lab.two].stop() == 0
        lab.launch(lab.two).says("cannot list")
        assert "cannot list" in lab.two.plugin("ADD", CONFIG, pod, CNI_ARGS=args).error(11)
        lab.assert_table(only_b, seconds=0)
    finally:
        lab.two.run("ip route del prohibit 192.0.2.1/32")
    lab.enforcers[lab.two].says("enforcing NetworkPolicy")


def test_turning_it_off_leaves_nothing_and_add_needs_no_daemon(lab):
    node, pod = lab.one, lab.one.pod("free")
    lab.set_policies(DENY_X)
    eventually(lambda: not lab.any_of(("y/b", "x/a")))
    lab.enforcers[node].stop()
    node.serve().stop()  # It is not the program that turned policy on.
    (node.directory / "run/flannel/subnet.policy/on").unlink()  # As at a reboot.
    assert "flanneld --network-policy" in node.plugin("ADD", CONFIG, pod).error(11)
    lab.flanneld(node).ready().stop()
    assert TABLE not in node.rules()
    assert [*node.directory.glob("run/**/*policy*"), *node.directory.glob("lib/**/*policy*")] == []
    assert lab.connects("y/b", "x/a")
    node.plugin("ADD", CONFIG, pod).ok()
    node.plugin("DEL", CONFIG, pod).ok()
    lab.start(node)  # With no record of their ADD, the pods are known by their status.
    lab.assert_table(lambda probe: "x" not in (probe.client[0], probe.server[0]))


def test_it_refuses_to_start_if_the_bridge_is_not_filtered(lab, make_host):
    node = make_host("n1", 11)
    node.run("sysctl -w net.bridge.bridge-nf-call-iptables=0")
    daemon = lab.flanneld(node, "--network-policy")
    assert daemon.exit_code() == 1
    daemon.says("needs br_netfilter")
    assert not list(node.directory.glob("**/*policy*"))


def test_a_missing_permission_is_named(lab, make_host):
    node = make_host("n1", 11)
    lab.cluster.add_node("n1", "10.244.9.0/24", cidrs=["10.244.9.0/24", "fd00:10:244:9::/64"])
    node.add_ipv6()
    daemon = lab.flanneld(node, "--network-policy").ready()  # With flannel's own role.
    for plural in ("pods", "namespaces", "networkpolicies"):
        daemon.says(f"needs the permission to list and watch {plural}")
    daemon.until(lambda: "needs the permission" in node.status()["error"])
    assert not node.status()["ready"]


def test_explain(lab):
    web = {"from": [peer(labels(pod="b"), {})], "ports": [{"port": "web"}]}
    lab.set_policies(
        {"x/deny": ingress(None), "x/web": ingress("c", {"ports": [{"port": 1}]}, web)}
    )
    client, server = lab.addresses["y/b"][0], lab.addresses["x/c"][0]
    assert lab.explain(client, "x/c:web") == (
        0,
        f"allowed: y/b ({client}) to x/c ({server}), TCP port 81\n"
        "  egress:  allowed: no policy isolates the pod\n"
        "  ingress: allowed: by x/web ingress[1]\n",
    )
    code, text = lab.explain("y/b", "x/c:81/udp", "--json")
    both_families = [each["ingress"] for each in json.loads(text)["connections"]]
    denied = {"allowed": False, "reason": "no-rule", "isolatedBy": ["x/deny", "x/web"]}
    assert (code, both_families) == (1, [denied | {"allowedBy": []}] * 2)
    assert "own node" in lab.explain("10.244.1.1", f"{server}:22")[1]
    assert lab.explain("10.244.2.1", f"{server}:22")[0] == 1
    assert lab.explain("y/b", "x/nobody:80") == (2, "pyflannel: the cluster has no pod x/nobody\n")
