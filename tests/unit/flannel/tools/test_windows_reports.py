"""What `wait`, `status` and `doctor` say of a Windows node on a node list."""

import json
from dataclasses import replace
from ipaddress import ip_network

import pytest

from cni import daemon_status, files
from flannel.backends.underlay import Locator, windows_host
from flannel.backends.windows import WindowsBackend
from flannel.cli import pyflannel
from flannel.daemon import flags
from flannel.daemon.family import Family
from flannel.daemon.health import Health
from flannel.daemon.reconcile import Reconciler
from flannel.errors import FlannelError
from flannel.model import settings
from flannel.model.lease import Update
from flannel.stores.file import FileStore
from hns.testing.documents import RPC_UNAVAILABLE
from tests.support.calls import policies, v2
from tests.support.doctor import Report
from tests.support.windows_node import OVERLAY

ENTRY = "nodes:\n- {name: win1, podCIDR: 10.244.1.0/24, publicIP: 192.0.2.10, vtepMAC: %s}\n"
FIRST_MAC, SECOND_MAC = "00:15:5d:aa:bb:01", "00:15:5d:aa:bb:02"


@pytest.fixture
def boot(sim, client, tmp_path):
    """Starts a daemon, which makes one pass. Returns its problem."""
    sim.queries_until_up = 0
    (tmp_path / "nodes.yaml").write_text(ENTRY % FIRST_MAC)
    paths = {"nodes-file": "nodes.yaml", "subnet-file": "subnet.env", "ipam-dir": "ipam"}
    given = flags.parse(
        [*(f"--{flag}={tmp_path}/{name}" for flag, name in paths.items()), "--ip-masq"]
    )

    def start(config=OVERLAY):
        options, store = flags.options(given), FileStore(given.nodes_file, "win1", config)
        backend = WindowsBackend(config, client, options, lambda: None)
        family = Family(config, Locator(windows_host(client.host), options, 4), backend)
        reconciler, problem = Reconciler("win1", store, [family], options), ""
        health = Health(daemon_status.path_beside(given.subnet_file), None)
        health.describe("flags", flags.for_status(given))
        health.describe("netConf", settings.net_conf([config]))
        reconciler.observe(Update(store.listing(), is_complete=True))
        try:
            reconciler.reconcile()
        except FlannelError as error:
            problem = str(error)
        health.end_pass(problem, reconciler.status(), 0)
        return problem

    with files.locked(str(tmp_path / "subnet.lock")):
        yield start


@pytest.fixture
def command(client, tmp_path, capsys):
    def call(name, *more):
        where = {"wait": ["--timeout=0.01"], "status": [f"--conf-dir={tmp_path}/net.d"]}
        where["doctor"] = [*where["status"], f"--bin-dir={tmp_path}", "--json"]
        arguments = [name, f"--subnet-file={tmp_path}/subnet.env", *where[name], *more]
        code = pyflannel.main(arguments, client=client)
        return code, "".join(capsys.readouterr())

    return call


def test_after_a_reboot_the_node_keeps_its_listed_mac_or_the_edit_is_named(
    boot, command, sim, tmp_path
):
    assert (boot(), command("wait")[0]) == ("", 0)
    sim.reboot()
    problem = boot()
    if sim.behaviour.chosen_mac != "taken":
        edit = f"vtepMAC: {SECOND_MAC}"
        code, said = command("wait")
        assert (edit in problem, code, edit in said) == (True, 1, True)
        assert f"nodes.yaml, give win1 {edit}" in Report(*command("doctor")).said("fail", "device")
        (tmp_path / "nodes.yaml").write_text(ENTRY % SECOND_MAC)
        problem = boot()
    assert (problem, command("wait")[0]) == ("", 0)
    assert Report(*command("doctor")).said("ok", "device")


def test_a_pod_with_old_nat_exceptions_is_named(boot, command, sim, on_hns, tmp_path, monkeypatch):
    boot()
    delegate = {"type": "win-overlay", "policies": policies(v2("OutBoundNAT"))}
    paths = {"subnetFile": f"{tmp_path}/subnet.env", "dataDir": f"{tmp_path}/saved"}
    config = {"cniVersion": "1.0.0", "name": OVERLAY.name, "type": "flannel", "delegate": delegate}
    on_hns("ADD", config | paths | {"ipam": {"dataDir": f"{tmp_path}/ipam"}}).ok()
    pod = [["K8S_POD_NAMESPACE", "shop"], ["K8S_POD_NAME", "web"]]
    cached = {"networkName": OVERLAY.name, "containerId": "pod1", "cniArgs": pod}
    (tmp_path / f"{OVERLAY.name}-pod1-eth0").write_text(json.dumps(cached))
    monkeypatch.setattr("cni.runtime_cache.DIRECTORY", str(tmp_path))
    with_lan = replace(OVERLAY, nat_exceptions=(ip_network("192.168.0.0/16"),))

    sim.fail("HcnModifyEndpoint")
    assert boot(with_lan) == ""
    assert (
        "old NAT     shop/web: its list of exceptions lacks 192.168.0.0/16" in command("status")[1]
    )
    assert "shop/web kept old NAT" in Report(*command("doctor")).said("fail", "pod-nat")

    sim.fail("HcnModifyEndpoint", RPC_UNAVAILABLE)
    boot(with_lan)
    assert Report(*command("doctor")).said("not checked", "pod-nat")

    boot(with_lan)
    assert "old NAT" not in command("status")[1]
    assert Report(*command("doctor")).said("ok", "pod-nat")
