"""The Windows enforcer on the in-process simulator. Packets are in tests/windows."""

import itertools
from ipaddress import ip_address, ip_network

import pytest

import hns
from flannel.errors import FlannelError
from flannel.policy import addresses, windows, windows_acls
from flannel.policy.compiler import Compiler
from flannel.policy.model import CLOSED, OPEN, PROTOCOLS, Allow, Isolation, Ports, Wanted
from flannel.policy.windows import WindowsEnforcer
from tests.support import naive_policy
from tests.support.random_policies import OUTSIDE, POD_ADDRESSES, PORTS, RandomCluster

POD, PEER = addresses.parse("10.244.1.5"), addresses.parse("10.244.2.7")
WEB = Isolation((Allow("web", (Ports(6, 80, 80),)),), None)
NAT = hns.Policy("OutBoundNAT", {"Exceptions": ["10.244.0.0/16"]})


def passes(policies, way, remote, protocol=6, port=80):
    """HNS's reading of a list of ACLs. A tie between an Allow and a Block is an error."""

    def has_port(listed):
        spans = (each.split("-") for each in listed.split(","))
        return any(int(each[0]) <= port <= int(each[-1]) for each in spans)

    def matches(acl):
        listed = acl.get("RemoteAddresses") or "0.0.0.0/0,::/0"
        return (
            (acl["Direction"], acl.get("RuleType", "Switch")) == (way, "Switch")
            and (acl.get("Protocols") or str(protocol)) == str(protocol)
            and has_port(acl.get("LocalPorts" if way == "In" else "RemotePorts") or "0-65535")
            and any(ip_address(remote) in ip_network(each) for each in listed.split(","))
        )

    acls = [each.settings for each in policies if each.type == "ACL"]
    matching = list(filter(matches, acls))
    first = min((each["Priority"] for each in matching), default=None)
    (action,) = {each["Action"] for each in matching if each["Priority"] == first} or {None}
    return action == "Allow" or not acls


def test_the_acls_agree_with_the_naive_evaluator():
    verdicts = []
    for seed in range(15):
        cluster, compiler = RandomCluster(seed), Compiler("n1")
        compiler.update(**cluster.start(), attached={})
        wanted, documents = compiler.wanted([]), cluster.documents
        for address, isolation in wanted.pods.items():
            own = addresses.spelled(address)
            acls = windows_acls.make(isolation, wanted.groups, [address], [], [])
            pod = naive_policy.pod_at(documents, own)
            peers = [
                p
                for p in (*itertools.chain(*POD_ADDRESSES), *OUTSIDE)
                if (":" in p) == (":" in own)
            ]
            ways = {"In": "ingress", "Out": "egress"}
            for way, peer, name, port in itertools.product(ways, peers, PROTOCOLS, PORTS[1:4]):
                expected = naive_policy.allows(documents, pod, ways[way], peer, name, port)
                verdicts.append(passes(acls, way, peer, PROTOCOLS[name], port))
                assert verdicts[-1] == (expected or peer == own), (seed, own, way, peer, name, port)
    assert min(verdicts.count(True), verdicts.count(False)) > 1000


@pytest.fixture
def node(sim, client, tmp_path, monkeypatch):
    class Node:
        def __init__(self):
            sim.add_network("cbr0", "Overlay")
            self.network, self.writes = client.networks("cbr0")[0].id, 0
            self.restart()

        def restart(self):
            self.enforcer = WindowsEnforcer(client, str(tmp_path / "subnet.env"))

        def add(self, *policies, name="pod_cbr0", address="10.244.1.5"):
            ips = [hns.IpConfig(address=ip_address(address))]
            wanted = hns.Endpoint(
                name=name, network_id=self.network, ip_configs=ips, policies=[NAT, *policies]
            )
            return client.create_endpoint(wanted).id

        def apply(self, isolation, *web, at=POD):
            """Returns the number of writes."""
            self.writes, subnets = 0, [ip_network("10.244.1.0/24")]
            self.enforcer.audit()
            self.enforcer.apply(Wanted(subnets, {at: isolation}, {"web": frozenset(web)}))
            return self.writes

    def counted(*arguments, modify=client.modify_endpoint):
        made.writes += 1
        modify(*arguments)

    made = Node()
    monkeypatch.setattr(client, "modify_endpoint", counted)
    monkeypatch.setattr(windows, "AUDIT_SECONDS", 0)
    return made


def test_it_writes_only_what_differs_also_after_a_restart(node, client):
    pod = node.add()
    assert node.apply(OPEN) == 0
    assert (node.apply(WEB, PEER), node.apply(WEB, PEER)) == (1, 0)
    node.restart()
    assert node.apply(WEB, PEER) == 0
    assert passes(client.endpoint(pod).policies, "In", "10.244.2.7")
    assert node.apply(WEB) == 1  # An empty group must not become an empty list.
    assert not passes(client.endpoint(pod).policies, "In", "10.244.2.7")
    assert passes(
        client.endpoint(pod).policies, "In", str(client.network(node.network).provider_address)
    )


def test_drift_is_repaired_and_removal_leaves_the_other_policies(node, client):
    theirs = hns.Policy("ACL", {"Action": "Block", "Direction": "Out", "Priority": 300})
    pods = [node.add(), node.add(theirs, name="other_cbr0", address="10.244.1.6")]
    before = [client.endpoint(each).policies for each in pods]
    node.apply(CLOSED)
    client.modify_endpoint(pods[0], "Remove", client.endpoint(pods[0]).policies_of("ACL")[-1:])
    assert node.apply(CLOSED) == 1
    node.enforcer.remove()
    assert [client.endpoint(each).policies for each in pods] == before


def test_an_unknown_pod_is_closed_and_the_hosts_endpoint_is_left_alone(node, client):
    pod, hosts = node.add(), node.add(name="cbr0_ep", address="10.244.1.2")
    node.apply(OPEN, at=POD + 1)
    assert not passes(client.endpoint(pod).policies, "In", "10.244.2.7")
    assert not passes(client.endpoint(pod).policies, "Out", "10.244.2.7")
    assert client.endpoint(hosts).policies_of("ACL") == []


def test_the_configs_block_still_wins_and_its_allow_does_not_open_the_pod(node, client):
    def acl(action, priority, **more):
        return hns.Policy(
            "ACL", {"Action": action, "Direction": "In", "Priority": priority, **more}
        )

    pod = node.add(acl("Block", 997, RemoteAddresses="10.244.2.8"), acl("Allow", 1000))
    for isolation, expected in ((WEB, [True, False, False]), (OPEN, [True, False, True])):
        node.apply(isolation, PEER, PEER + 1)
        held = client.endpoint(pod).policies
        assert [passes(held, "In", f"10.244.2.{n}") for n in (7, 8, 9)] == expected


def test_a_write_that_hns_drops_is_an_error(node, client, monkeypatch):
    node.add()
    monkeypatch.setattr(client, "modify_endpoint", lambda *_: None)
    with pytest.raises(FlannelError, match=r"10\.244\.1\.5: HNS accepted the ACLs"):
        node.apply(CLOSED)
