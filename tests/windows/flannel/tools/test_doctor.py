"""status, doctor and ipam on a Windows node: on the simulator in this process, and under Wine."""

import json
import zipfile

import pytest

import hns
from cni import daemon_status, files
from flannel.backends.underlay import Locator
from flannel.backends.windows import WindowsBackend
from flannel.cli import pyflannel
from flannel.daemon import flags, open_store, publisher
from flannel.daemon.family import Family
from flannel.daemon.health import Health
from flannel.daemon.metrics import Metrics
from flannel.daemon.reconcile import Reconciler
from flannel.model import settings
from flannel.tools.survey.windows import Windows
from hns import firewall
from hns.testing import documents
from hns.testing.host import Adapter
from tests.simulator import model
from tests.support import calls
from tests.support.calls import policies, v2
from tests.support.doctor import Report
from tests.support.windows_node import BRIDGE, OVERLAY, about_to_create
from tests.support.wine import SCRIPTS

CLUSTER, SERVICES = "10.244.0.0/16", "10.96.0.0/16"
PEER = ("n2", "10.244.2.0/24", "192.0.2.12", "02:00:00:00:00:02")
ALLOW = "v2.30|Action=Allow|Active=TRUE|Dir=In|Protocol=17|LPort=4789|Name=pyflannel VXLAN|"
FORBIDDEN = ["config-map", "dns-address", "network-policies"]  # To flannel's role.


def plugin(name="flannel.4096", exceptions=(CLUSTER, SERVICES), dns="10.96.0.10", **delegate):
    route = v2("SDNRoute", DestinationPrefix=SERVICES, NeedEncap=True)
    delegate = {"type": "win-overlay", "dns": {"nameservers": [dns]}} | delegate
    delegate["policies"] = policies(v2("OutBoundNAT", Exceptions=list(exceptions)), route)
    return {"cniVersion": "1.0.0", "name": name, "type": "flannel", "delegate": delegate}


class Simulated:
    """A daemon that makes a pass only when told to, and so leaves a fault for the doctor."""

    def __init__(self, sim, client, cluster, directory, capsys):
        self.sim, self.cluster, self.directory = sim, cluster, directory
        self._client, self._capsys = client, capsys
        self.store = directory / "networks/flannel.4096"
        for folder in ("net.d", "bin"):
            (directory / folder).mkdir()
        (directory / "bin/flannel.exe").write_text("from cni.main import flannel")
        (directory / "bin/flannel.exe").chmod(0o755)
        self.configure(plugin())

    def configure(self, config):
        ipam = {"dataDir": str(self.directory / "networks")}
        here = {"subnetFile": f"{self.directory}/subnet.env", "dataDir": f"{self.directory}/pods"}
        self.config = config | here | {"ipam": ipam}
        (self.directory / "net.d/10-flannel.conf").write_text(json.dumps(self.config))

    def start(self, config=OVERLAY):
        paths = [f"--subnet-file={self.directory}/subnet.env", f"--ipam-dir={self.store.parent}"]
        kubernetes = ["--kube-subnet-mgr", f"--kubeconfig-file={self.cluster.kubeconfig}"]
        given = flags.parse([*paths, *kubernetes, "--ip-masq"])
        options, self._store = flags.options(given), open_store.kubernetes(given)
        backend = WindowsBackend(config, self._client, options, lambda: None)
        family = Family(config, Locator(Windows(self._client).host, options, 4), backend)
        self._reconciler = Reconciler("win1", self._store, [family], options)
        self._health = Health(
            daemon_status.path_beside(given.subnet_file), Metrics(flags.options(given))
        )
        self._health.describe("flags", flags.for_status(given))
        self._health.describe("netConf", settings.net_conf([config]))
        self.reconcile()
        return self

    def reconcile(self):
        self._reconciler.observe(next(self._store.watch()))
        self._reconciler.reconcile()
        self._health.end_pass("", self._reconciler.status(), 0)

    def add(self, pod):
        env = calls.environment("ADD", pod, self.sim.add_namespace())
        return calls.in_process("flannel", env, self.config, self._client).address()

    def run(self, command, *more):
        where = [f"--subnet-file={self.directory}/subnet.env", f"--conf-dir={self.directory}/net.d"]
        code = pyflannel.main([command, "--json", *where, *more], client=self._client)
        return code, self._capsys.readouterr().out

    def json(self, command, *more):
        return json.loads(self.run(command, *more)[1])

    def doctor(self, *more):
        more = more or [f"--service-cidr={SERVICES}"]
        return Report(*self.run("doctor", f"--bin-dir={self.directory}/bin", *more))


@pytest.fixture
def stopped(sim, client, cluster, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(publisher, "_PATIENCE_SECONDS", 60)  # No loop collects a late answer here.
    sim.queries_until_up = 0
    cluster.add_node("win1", "10.244.1.0/24")
    with files.locked(str(tmp_path / "subnet.lock")):
        yield Simulated(sim, client, cluster, tmp_path, capsys)


@pytest.fixture
def node(stopped, cluster):
    cluster.add_peer(*PEER)
    return stopped.start()


def test_a_healthy_node_passes_and_what_is_unknown_is_not_called_ok(node, cluster, sim, client):
    node.add("pod1")
    assert "kube-proxy is not working" in node.doctor().said("warn", "kube-proxy")
    pods = [each.id for each in client.endpoints() if not each.is_remote]
    ports = [hns.LoadBalancerPort(protocol=6, internal_port=80, external_port=80)]
    client.create_load_balancer(hns.LoadBalancer(endpoint_ids=pods, ports=ports))
    writes = sim.writes()
    report = node.doctor(f"--kubeconfig={cluster.admin_kubeconfig}")
    assert (report.codes("fail"), report.codes("warn")) == ([], [])
    assert report.codes("not checked") == ["firewall", "dns-address"]
    report = node.doctor(f"--kubeconfig={cluster.kubeconfig}")  # It may not read the service range.
    assert report.codes("not checked") == ["firewall", "nat-service-range", "dns-range", *FORBIDDEN]
    assert (report.exit_code, sim.writes()) == (0, writes)


@pytest.mark.parametrize(
    ("config", "verdict", "code", "named"),
    [
        (
            plugin(name="vxlan0"),
            "fail",
            "network-name",
            "vxlan0, and the daemon makes flannel.4096",
        ),
        (plugin(exceptions=[CLUSTER]), "fail", "nat-service-range", f"lack {SERVICES}"),
        (plugin(exceptions=[SERVICES]), "warn", "nat-cluster-range", f"lack {CLUSTER}"),
        (plugin(dns="11.0.0.10"), "fail", "dns-range", "11.0.0.10 is outside"),
        (plugin(exceptions=["<ServiceCIDR>"]), "fail", "conflist", "<ServiceCIDR>"),
        (plugin(type="win-bridge"), "fail", "plugin-backend", "the backend is vxlan"),
        (plugin(type="other"), "fail", "plugin-missing", "needs other, host-local"),
    ],
)
def test_a_fault_in_the_conflist(node, config, verdict, code, named):
    node.configure(config)
    report = node.doctor()
    assert [each for each in report.codes(verdict) if each != "kube-proxy"] == [code]
    assert named in report.said(verdict, code)


def with_policies(*bodies):
    return plugin() | {"delegate": plugin()["delegate"] | {"policies": policies(*bodies)}}


@pytest.mark.parametrize(
    ("config", "verdict", "code"),
    [
        (plugin() | {"type": "nat"}, "fail", "conflist-missing"),
        (plugin() | {"plugins": [plugin()]}, "fail", "conflist-unloadable"),
        (plugin(type="bridge"), "fail", "conflist-system"),
        (plugin(type="other"), "not checked", "conflist-delegate"),
        (plugin() | {"cniVersion": "1.1.0"}, "warn", "cni-version"),
        (plugin() | {"policies": policies(v2("OutBoundNAT"))}, "warn", "unread-key"),
        (plugin(dns=None) | {"delegate": {"type": "win-overlay"}}, "warn", "dns-missing"),
        (plugin(exceptions=[CLUSTER, SERVICES, "192.0.2.0/24"]), "warn", "nat-lan"),
        (with_policies(v2("OutBoundNAT", Exceptions=[SERVICES])), "warn", "service-route"),
        (with_policies({"Type": "PA", "PA": "192.0.2.99"}), "warn", "provider-address"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_other_findings_of_a_conflist(node, config, verdict, code):
    assert code not in node.doctor().codes(verdict)
    node.configure(config)
    assert node.doctor().said(verdict, code)


def test_containerds_own_config_shadows_ours(node, tmp_path):
    (tmp_path / "net.d/0-containerd-nat.conf").write_text('{"name": "nat", "type": "nat"}')
    assert "0-containerd-nat.conf wins" in node.doctor().only_failure("conflist-order")


def test_an_old_or_silent_hns(node, sim):
    sim.version = {"Major": 8, "Minor": 1}
    assert "HNS is 8.1" in node.doctor().only_failure("hns-version")
    sim.fail("H", model.RPC_UNAVAILABLE, times=999)
    report = node.doctor()
    assert "HNS does not answer" in report.only_failure("hns-version")
    assert {"device", "peer-entries"} <= set(report.codes("not checked"))


def test_linux_nodes_on_their_default_vni(node, cluster):
    cluster.add_peer("old", "10.244.5.0/24", "192.0.2.21", "02:00:00:00:00:05", vni=1)
    report = node.doctor()
    assert report.codes("fail") == ["linux-defaults", "peer-vni"]
    assert "is set on old" in report.said("fail", "linux-defaults")


def test_a_restart_of_hns_and_the_pod_that_it_loses(node, sim):
    address = node.add("pod1")
    sim.restart()
    report = node.doctor()
    assert report.codes("fail") == ["device", "peer-entries"]
    assert "the HNS network flannel.4096 is missing" in report.said("fail", "device")
    node.reconcile()
    assert f"pod1 ({address})" in node.doctor().only_failure("lost-pods")


def test_a_network_that_is_bound_to_another_adapter(node, sim):
    sim.host.adapters[7] = Adapter("eth1", ["198.51.100.10"])
    (network,) = sim.objects["Network"].values()
    documents.settings(network, "ProviderAddress")[0]["ProviderAddress"] = "198.51.100.10"
    assert "flannel.4096 is bound to 198.51.100.10" in node.doctor().only_failure("interface")


def test_a_subnet_env_that_has_survived_a_move(node, tmp_path):
    (tmp_path / "subnet.env").write_text(calls.SUBNET_ENV.replace("10.244.1.1", "10.244.9.1"))
    assert "it has 10.244.9.0/24" in node.doctor().only_failure("subnet-env")


def test_a_bridge_whose_adapter_does_not_forward(stopped, sim):
    stopped.configure(plugin("cbr0", type="win-bridge"))
    assert stopped.start(BRIDGE).doctor().exit_code == 0
    sim.host.forwarding.remove(sim.host.index_of("10.244.1.2"))
    assert "vEthernet (cbr0_ep) does not forward" in stopped.doctor().only_failure("forwarding")


def test_beside_a_daemon_that_leaves_no_status(node, cluster, tmp_path):
    (tmp_path / "subnet.status.json").unlink()
    status = node.json("status", f"--kubeconfig={cluster.kubeconfig}")
    assert (status["lease"]["node"], status["netConf"]["Backend"]["VNI"]) == ("win1", 4096)
    assert [(p["name"], p["state"]) for p in status["peerList"]] == [("n2", "programmed")]
    assert node.doctor().exit_code == 0


def test_ipam_frees_a_leak_but_no_pod_nor_the_vip_nor_an_add_in_progress(node, sim):
    live, dead = node.add("live"), node.add("dead")
    sim.objects["Endpoint"].popitem()
    assert dead in node.doctor().said("warn", "leaked-addresses")
    with about_to_create(sim, node.add, "adding") as adding:
        states = [each["state"] for each in node.json("ipam")["reservations"]]
        assert states == ["source VIP", "live", "leaked", "in progress"]
        assert [r["address"] for r in node.json("ipam", "release", "--min-age=0")["released"]] == [
            dead
        ]
    held = {"10.244.1.2": "kube-proxy", live: "live", adding.result(): "adding"}
    assert calls.reservations(node.store) == held


def reserve_as_go(node, container):
    """Its flannel plugin saves the config, and then its host-local reserves."""
    ipam = {"type": "host-local", "dataDir": str(node.store.parent)}
    record = {"name": "flannel.4096", "type": "win-overlay", "ipam": ipam}
    (node.directory / "pods").mkdir(exist_ok=True)
    (node.directory / "pods" / container).write_text(json.dumps(record))
    (node.store / "10.244.1.9").write_bytes(f"{container}\r\neth0".encode())


def test_ipam_gives_a_plugin_that_takes_no_lock_time_to_finish(node, sim, monkeypatch):
    reserve_as_go(node, "by-go")
    waits = []

    def finish(seconds):
        waits.append(round(seconds, -1))
        sim.add_endpoint("by-go_flannel.4096", sim.all("Network")[0], "10.244.1.9")

    with monkeypatch.context() as patched:
        patched.setattr("time.sleep", finish)
        assert (node.json("ipam", "release"), waits) == ({"released": []}, [60])


@pytest.mark.parametrize("flag", ["--network=../pods", "--network=flannel.4096"])
def test_ipam_frees_nothing_for_an_unknown_network_or_while_hns_is_silent(node, sim, flag):
    reserve_as_go(node, "gone")
    sim.fail("HNSCall GET /endpoints", model.RPC_UNAVAILABLE, skip=2)  # After the listing.
    assert node.run("ipam", "release", "--min-age=0", flag) == (1, "")
    assert "10.244.1.9" in calls.reservations(node.store)


@pytest.mark.parametrize(
    ("rules", "admits"),
    [
        ([ALLOW], True),
        ([ALLOW.replace("LPort=4789", "LPort=53|LPort2_10=4000-5000")], True),
        (["v2.30|Action=Allow|Active=TRUE|Dir=In|"], True),
        ([ALLOW, ALLOW.replace("Allow", "Block")], False),
        ([ALLOW.replace("TRUE", "FALSE"), ALLOW.replace("=17", "=6")], False),
        ([f"{ALLOW}Profile=Domain|", rf"{ALLOW}App=C:\a.exe|"], False),
        ([ALLOW.replace("4789", "Teredo"), ALLOW.replace("=In", "=Out")], False),
    ],
)
def test_which_firewall_rules_admit_the_port(rules, admits):
    assert firewall.Profile("Public", False, rules).admits_udp(4789) == admits


def test_the_three_commands_under_wine(windows, sim, cluster, make_host, start):
    def run(*arguments):
        done = windows.run(rf"{SCRIPTS}\pyflannel.exe", *arguments, check=False)
        assert b"Traceback" not in done.stderr, done.stderr.decode()
        return done.returncode, done.stdout.decode()

    def doctor(*more):
        known = (f"--bin-dir={SCRIPTS}", f"--service-cidr={SERVICES}")
        return Report(*run("doctor", "--json", *known, *more))

    for number, name in enumerate(("win1", "n2"), 1):
        cluster.add_node(name, f"10.244.{number}.0/24")
    linux = make_host("n2", 12)
    linux.flanneld("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}")
    windows.write("C:/etc/cni/net.d/10-flannel.conf", json.dumps(plugin()))
    start("--ip-masq", "--sweep-interval=0").ready().says("peers programmed: 1")
    address = windows.plugin(
        plugin(), calls.environment("ADD", netns=sim.add_namespace())
    ).address()

    report = doctor("--probe", r"--bundle=C:\run\bundle.zip")
    assert (report.codes("fail"), report.codes("not checked")) == ([], ["firewall", *FORBIDDEN])
    assert report.probes["n2"]["outcome"] == "ok"
    with zipfile.ZipFile(windows.path("C:/run/bundle.zip")) as bundle:
        assert (bundle.read("missing.json"), b"pod1_" in bundle.read("hns-endpoints.json")) == (
            b"{}",
            True,
        )
    lines = {" ".join(line.split()) for line in run("status")[1].splitlines()}
    assert {"n2 10.244.2.0/24 192.0.2.12 programmed", f"- {address} pod1"} <= lines
    windows.write("C:/var/lib/cni/networks/flannel.4096/10.244.1.9", "gone\r\neth0")
    windows.write("C:/var/lib/cni/flannel/gone", "")
    assert "10.244.1.9  leaked" in run("ipam", "release", "--min-age=0")[1]
    assert not windows.path("C:/var/lib/cni/networks/flannel.4096/10.244.1.9").exists()

    key = rf"HKEY_LOCAL_MACHINE\{firewall.LOCAL}"
    profiles = (rf"[{key}\{name}Profile]" for name in ("Domain", "Standard", "Public"))
    entries = [f'{each}\n"EnableFirewall"=dword:00000001' for each in profiles]
    entries.append(f'[{key}\\FirewallRules]\n"ours"="{ALLOW.replace("4789", "8472")}"')
    windows.write("C:/run/firewall.reg", "\n".join(["REGEDIT4", *entries, ""]))
    windows.run("reg", "import", r"C:\run\firewall.reg")
    try:
        assert "does not admit UDP 4789" in doctor().only_failure("firewall")
    finally:
        windows.run("reg", "delete", key, "/f")
