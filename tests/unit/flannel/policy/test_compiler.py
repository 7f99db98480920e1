import itertools
from collections import Counter

import pytest

from flannel.policy import addresses
from flannel.policy.compiler import Compiler, permits
from flannel.policy.model import CLOSED, DIRECTIONS, OPEN, PROTOCOLS
from tests.support import naive_policy
from tests.support.random_policies import OUTSIDE, POD_ADDRESSES, PORTS, RandomCluster, converted

PEERS = {text: addresses.parse(text) for text in (*itertools.chain(*POD_ADDRESSES), *OUTSIDE)}
ADDRESS = addresses.parse("10.244.1.2")


def compare(compiler, documents, seen):
    wanted = compiler.wanted([])
    local = {text: naive_policy.pod_at(documents, text) for text in PEERS}
    local = {text: pod for text, pod in local.items() if pod and pod["spec"]["nodeName"] == "n1"}
    assert set(wanted.pods) == {PEERS[text] for text in local}
    for own, direction, peer in itertools.product(local, DIRECTIONS, PEERS):
        if (":" in own) != (":" in peer):
            continue
        allows = getattr(wanted.pods[PEERS[own]], direction)
        for name, port in itertools.product(PROTOCOLS, PORTS):
            expected = naive_policy.allows(documents, local[own], direction, peer, name, port)
            packet = (PEERS[peer], PROTOCOLS[name], port)
            found = allows is None or any(permits(each, wanted.groups, *packet) for each in allows)
            assert found == expected, (own, direction, peer, name, port)
            seen[allows is not None, found] += 1
            if port == 80 and name == "TCP":
                pod = compiler.directory.owners[PEERS[own]]
                assert compiler.judge(pod, direction, *packet).is_allowed == expected


@pytest.mark.parametrize("first_seed", [0, 1000])
def test_it_agrees_with_a_naive_evaluator_through_every_change(first_seed):
    seen = Counter()
    for seed in range(first_seed, first_seed + 25):
        print("seed", seed)
        cluster, compiler = RandomCluster(seed), Compiler("n1")
        for step in (cluster.start, *[cluster.change] * 7):
            compiler.update(**step(), attached={})
            compare(compiler, cluster.documents, seen)
    assert min(seen[True, True], seen[True, False], seen[False, True]) > 10_000


def pod(name, ip="10.244.1.2", node="n1", spec=None, **metadata):
    document = {
        "metadata": {"namespace": "x", "name": name, "labels": {"pod": name}, **metadata},
        "spec": {"nodeName": node, **(spec or {})},
        "status": {"podIPs": [{"ip": ip}]},
    }
    return {f"x/{name}": converted("pods", document)}


def compiled(pods, spec, attached=None):
    policy = converted("policies", {"metadata": {"namespace": "x", "name": "p"}, "spec": spec})
    compiler = Compiler("n1")
    compiler.update(pods, {}, {"x/p": policy}, attached or {})
    return compiler.wanted([])


@pytest.mark.parametrize(
    ("old", "attached"),
    [
        ({"creationTimestamp": "2020"}, None),
        ({"creationTimestamp": "2030", "deletionTimestamp": "2031"}, None),
        ({"creationTimestamp": "2030", "node": "n2"}, None),
        ({"creationTimestamp": "2030"}, {"x/new": [ADDRESS]}),
    ],
    ids=["older", "terminating", "another node's", "ADD says otherwise"],
)
def test_a_reused_address_is_its_new_pods(old, attached):
    pods = pod("old", **old) | pod("new", creationTimestamp="2025")
    spec = {"podSelector": {"matchLabels": {"pod": "new"}}, "policyTypes": ["Ingress", "Egress"]}
    assert compiled(pods, spec, attached).pods == {ADDRESS: CLOSED}
    assert compiled(pod("old", **old) | pod("other"), spec, {"x/other": [ADDRESS]}).pods == {
        ADDRESS: OPEN
    }


@pytest.mark.parametrize(
    "rule",
    [
        {"from": [{"laterKind": {}}]},
        {"from": [{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["nonsense"]}}]},
        {"ports": [{"protocol": "QUIC"}]},
        {"ports": [{"port": "absent"}]},
    ],
)
def test_what_cannot_be_resolved_allows_nothing(rule):
    assert compiled(pod("a"), {"ingress": [rule]}).pods[ADDRESS].ingress == ()


def test_a_namespace_not_yet_heard_of_matches_no_negation():
    selector = {"matchExpressions": [{"key": "untrusted", "operator": "DoesNotExist"}]}
    wanted = compiled(pod("a"), {"ingress": [{"from": [{"namespaceSelector": selector}]}]})
    assert list(wanted.groups.values()) == [set()]


def test_a_sidecars_port_counts_and_an_init_containers_does_not():
    def container(number, **more):
        return {"ports": [{"name": "http", "containerPort": number}], **more}

    spec = {"initContainers": [container(80), container(81, restartPolicy="Always")]}
    wanted = compiled(pod("a", spec=spec), {"ingress": [{"ports": [{"port": "http"}]}]})
    assert [allow.ports for allow in wanted.pods[ADDRESS].ingress] == [((6, 81, 81),)]


def test_leading_zeros_are_decimal():
    assert addresses.parse_range("010.244.001.000/24") == addresses.parse_range("10.244.1.0/24")
