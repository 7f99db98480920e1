"""Running pods follow NATExceptions and the installed conflist."""

import json
from dataclasses import replace
from ipaddress import ip_network
from uuid import UUID

import pytest

import hns
from cni import nat_exceptions
from flannel.tools.install import removal
from flannel.tools.install.pods import Lease
from hns.testing import documents
from tests.support.calls import SUBNET_ENV, policies, v2
from tests.support.windows_node import BRIDGE, OVERLAY

CLUSTER, SERVICES, LAN, VPN = "10.244.0.0/16", "10.96.0.0/12", "192.168.0.0/16", "172.16.0.0/12"


class Site:
    """A node with a conflist, a daemon and two pods."""

    def __init__(self, sim, start, on_hns, directory, plugin):
        self.sim, self._start, self._on_hns, self._directory = sim, start, on_hns, directory
        self.net_conf, self._plugin = OVERLAY if "overlay" in plugin else BRIDGE, plugin
        self.path = directory / "net.d/10-flannel.conflist"
        self.path.parent.mkdir()
        (directory / "subnet.env").write_text(SUBNET_ENV)
        self.install(SERVICES)
        self.restart()
        self.results = {pod: self.call("ADD", pod).ok() for pod in ("a", "b")}

    def install(self, *exceptions, encoding="utf-8", **settings):
        route = v2("SDNRoute", DestinationPrefix=SERVICES, NeedEncap=True)
        key = "AdditionalArgs" if "sdn" in self._plugin else "policies"
        nat = v2("OutBoundNAT", Exceptions=list(exceptions), **settings)
        self.config = {
            "type": "flannel",
            "subnetFile": f"{self._directory}/subnet.env",
            "dataDir": f"{self._directory}/saved",
            "ipam": {"dataDir": str(self._directory)},
            "delegate": {"type": self._plugin, key: policies(nat, route), "loopbackDSR": True},
        }
        self.shared = {"cniVersion": "1.0.0", "name": self.net_conf.name}
        self.path.write_text(json.dumps(self.shared | {"plugins": [self.config]}), encoding)

    def restart(self):
        self.node = self._start(self.net_conf, ip_masq=True, cni_conf_dir=str(self.path.parent))
        self.node.reconcile()

    def set_cluster_wide(self, *exceptions):
        self.net_conf = replace(self.net_conf, nat_exceptions=tuple(map(ip_network, exceptions)))
        nat_exceptions.save(self.config["subnetFile"], self.net_conf.nat_exceptions)
        self.node.backend.reconfigure(self.net_conf)

    def call(self, command, pod):
        previous = {"prevResult": self.results[pod]} if command == "CHECK" else {}
        ports = [{"hostPort": 8000 + ord(pod), "containerPort": 80}]
        runtime = {"runtimeConfig": {"portMappings": ports}}
        return self._on_hns(command, self.shared | self.config | previous | runtime, pod)

    def pods(self):
        return [e for e in self.sim.all("Endpoint") if e["Name"].endswith(f"_{self.net_conf.name}")]

    def spared(self):
        nats = (each for pod in self.pods() for each in documents.settings(pod, "OutBoundNAT"))
        return [set(each["Exceptions"]) for each in nats if "Exceptions" in each]

    def other_policies(self):
        held = (each for pod in self.pods() for each in pod["Policies"])
        return sorted(json.dumps(each) for each in held if "Exceptions" not in each["Settings"])

    def old(self):
        return self.node.backend.status()["oldNatPods"]

    def updates(self):
        before = self.sim.calls.count("HcnModifyEndpoint")
        self.node.reconcile()
        return self.sim.calls.count("HcnModifyEndpoint") - before


@pytest.fixture
def site(sim, start, on_hns, tmp_path, request):
    return Site(sim, start, on_hns, tmp_path, getattr(request, "param", "win-overlay"))


@pytest.mark.parametrize("site", ["win-overlay", "win-bridge", "sdnoverlay"], indirect=True)
def test_pods_follow_both_lists_and_keep_their_other_policies(site, client, clock):
    acl = hns.policy("ACL", Id="theirs", Action="Block", Direction="In", Priority=7)
    client.modify_endpoint(UUID(site.pods()[0]["ID"]), "Add", [acl])
    others = site.other_policies()
    site.set_cluster_wide(LAN)
    assert f"a_{site.net_conf.name} has old NAT exceptions" in site.call("CHECK", "a").error(100)
    assert (site.updates(), site.spared()) == (2, [{CLUSTER, SERVICES, LAN}] * 2)
    site.install(VPN, encoding="utf-16")
    assert f"lacks {VPN} and still has {SERVICES}" in site.call("CHECK", "a").error(100)
    assert (site.updates(), site.spared()) == (2, [{CLUSTER, VPN, LAN}] * 2)
    site.set_cluster_wide()
    assert (site.updates(), site.spared()) == (2, [{CLUSTER, VPN}] * 2)
    assert (site.other_policies(), site.old()) == (others, {})
    site.call("CHECK", "a").ok()

    site.call("ADD", "c").ok()
    writes = site.sim.writes()
    clock(61)
    site.node.reconcile()
    site.restart()
    assert site.sim.writes() == writes


def test_another_order_or_spelling_is_no_difference(site):
    site.install(CLUSTER, "10.96.0.1/12", SERVICES)
    assert site.updates() == 0


def test_a_change_while_the_daemon_was_stopped_is_followed(site):
    site.install(LAN)
    site.restart()
    assert site.spared() == [{CLUSTER, LAN}] * 2


@pytest.mark.parametrize("fault", ["refused", "ignored"])
def test_a_pod_that_hns_does_not_update_is_named_and_tried_again(site, clock, caplog, fault):
    modify, stuck = site.sim.modify, site.pods()[0]["ID"]

    def unwilling(kind, target, request):
        if target["ID"] != stuck:
            modify(kind, target, request)
        elif fault == "refused":
            raise documents.Refusal(documents.BAD_POLICY, "Not now.")

    site.sim.modify = unwilling
    site.set_cluster_wide(LAN)
    assert (site.updates(), site.updates()) == (2, 0)
    assert list(site.old()) == ["a"]
    assert site.old()["a"].startswith(f"lacks {LAN}; ")
    assert ("Not now." if fault == "refused" else "did not apply") in site.old()["a"]
    assert f"lacks {LAN}" in site.call("CHECK", "a").error(100)
    site.call("CHECK", "b").ok()
    clock(61)
    assert (site.updates(), caplog.text.count("pod a has old NAT exceptions")) == (1, 1)
    site.sim.modify = modify
    clock(61)
    assert (site.updates(), site.old()) == (1, {})


def test_an_outage_of_hns_loses_no_change(site):
    site.set_cluster_wide(LAN)
    site.sim.fail("HcnModifyEndpoint", documents.RPC_UNAVAILABLE, skip=1)
    site.node.reconcile()
    assert site.old() is None
    site.set_cluster_wide()  # Back again, before the second pod has had its turn.
    assert (site.updates(), site.spared()) == (1, [{CLUSTER, SERVICES}] * 2)


def test_a_pod_that_is_deleted_meanwhile_is_not_named(site):
    site.set_cluster_wide(LAN)
    first = UUID(site.pods()[0]["ID"])
    site.sim.before("HcnModifyEndpoint", lambda: site.sim.objects["Endpoint"].pop(first))
    site.node.reconcile()
    assert (site.old(), site.spared()) == ({}, [{CLUSTER, SERVICES, LAN}])


@pytest.mark.parametrize("damage", ["cut short", "bad range"])
def test_a_conflist_that_is_amiss_changes_no_pod(site, caplog, damage):
    site.install(LAN)
    site.node.reconcile()
    site.install("10.0.0.0/99")
    if damage == "cut short":
        site.path.write_text(site.path.read_text()[:40])
    site.node.reconcile()
    site.restart()
    assert site.spared() == [{CLUSTER, LAN}] * 2
    assert f"running pods do not follow {site.path}" in caplog.text


def test_behind_another_plugin_pods_keep_their_own_list_and_get_the_clusters(site):
    (site.path.parent / "00-multus.conf").write_text('{"name": "multus", "type": "multus"}')
    site.install(VPN)
    site.restart()
    site.set_cluster_wide(LAN)
    assert (site.updates(), site.spared()) == (2, [{CLUSTER, SERVICES, LAN}] * 2)


def test_endpoints_that_the_conflist_did_not_make_are_left_alone(site):
    nat = {"Policies": [v2("OutBoundNAT", Exceptions=[VPN])], "_attached": ["container"]}
    for name in ("by-hand_flannel.4096", "theirs"):
        site.sim.add_endpoint(name, site.sim.all("Network")[0], "10.244.1.99", **nat)
    before = site.sim.all("Endpoint")[2:]
    site.set_cluster_wide(LAN)
    assert (site.updates(), site.sim.all("Endpoint")[2:]) == (2, before)


def test_a_conflist_without_the_flannel_plugin_is_followed_too(site, on_hns):
    def install(exception):
        nat = v2("OutBoundNAT", Exceptions=[exception], VirtualIP="192.0.2.10")
        config = site.shared | {"type": "win-overlay", "policies": policies(nat)}
        site.path.write_text(json.dumps(config))
        return config

    on_hns("ADD", install(LAN), "direct").ok()
    install(VPN)
    assert (site.updates(), site.spared()[2]) == (1, {VPN})


def test_uninstall_removes_the_files_that_an_update_leaves(site, tmp_path):
    site.set_cluster_wide(LAN)
    assert site.updates() == 2
    removal._state(f"{tmp_path}/subnet.env", str(tmp_path), [], [], Lease([], [])).do()
    # The network's own last step forgets the leased subnets.
    assert {each.name for each in tmp_path.glob("subnet.*")} <= {"subnet.leased.json"}
