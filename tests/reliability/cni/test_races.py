"""Many processes at once, ours and Go's, on one store."""

import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.support import calls
from tests.support.hosts import run
from tests.support.pods import LinuxPods
from tests.support.steps import Process
from tests.support.tools import GO_PLUGINS, PATH, eventually, program
from vxlan.firewall.nftables import Chain, Table

# What Go's flannel plugin saves for the stock conflist, when flanneld does not masquerade.
SAVED_BY_GO = {
    "cniVersion": "1.0.0",
    "hairpinMode": True,
    "ipMasq": True,
    "ipam": {
        "ranges": [[{"subnet": "10.244.1.0/24"}]],
        "routes": [{"dst": "10.244.0.0/16"}],
        "type": "host-local",
    },
    "isDefaultGateway": True,
    "isGateway": True,
    "mtu": 1450,
    "name": "cbr0",
    "type": "bridge",
}
STOCK = {"cniVersion": "1.0.0", "name": "cbr0", **calls.stock_conflist()["plugins"][0]}


def race(*teams):
    """Each team is a process, and each of its jobs a thread. All processes start together."""
    line = multiprocessing.Barrier(len(teams))

    def work(jobs, _):
        with ThreadPoolExecutor(len(jobs)) as pool:
            line.wait(60)
            return list(pool.map(lambda job: job(), jobs))

    processes = [Process(partial(work, jobs)) for jobs in teams]
    return [answer for process in processes for answer in process.end().value]


def test_250_adds_and_then_dels_against_gc(tmp_path):
    go, store = program(GO_PLUGINS / "host-local"), tmp_path / "cbr0"
    ipam = {"subnet": "10.244.1.0/24", "dataDir": str(tmp_path)}
    config = {"cniVersion": "1.0.0", "name": "cbr0", "type": "host-local", "ipam": ipam}
    names = [f"pod{number}" for number in range(250)]

    def ours(command, name, **more):
        return calls.in_process("host-local", calls.environment(command, name), config | more)

    def theirs(command, name):
        env = calls.environment(command, name, CNI_PATH=str(GO_PLUGINS))
        done = run([go], env=env, input=calls.encode(config), check=False)
        return calls.Answer(done.returncode, done.stdout, done.stderr)

    def teams(command, callers, names):
        size = len(names) // len(callers)
        return [
            [partial(call, command, name) for name in names[at * size : (at + 1) * size]]
            for at, call in enumerate(callers)
        ]

    given = [each.address() for each in race(*teams("ADD", [ours, theirs] * 2 + [ours], names))]
    assert len(set(given)) == 250
    assert calls.reservations(store) == dict(zip(given, names, strict=True))

    kept, deleted = names[::10], [name for n, name in enumerate(names) if n % 10 > 1]
    gc = partial(ours, "GC", "", cniVersion="1.1.0", **calls.keeping(*kept))
    for answer in race(*teams("DEL", [theirs, ours] * 2, deleted), [gc], [gc]):
        answer.ok()
    assert calls.reservations(store) == dict(zip(given[::10], kept, strict=True))


def test_whole_pods_and_then_dels_against_gc(node, tmp_path):
    pods, names = LinuxPods(tmp_path, node), [f"pod{number}" for number in range(24)]
    pods.call("ADD", "live").ok()
    before = pods.everything()
    for name in names:
        pods.netns(name)

    def teams(command):
        return [[partial(pods.call, command, name) for name in names[at::4]] for at in range(4)]

    assert len({answer.address() for answer in race(*teams("ADD"))}) == len(names)
    pods.assert_each_address_is_reserved_for_its_pod()
    gc = partial(pods.call, "GC", "live")
    for answer in race(*teams("DEL"), [gc], [gc]):
        answer.ok()
    assert pods.everything() == before
    assert pods.is_connected("live")


def test_a_chain_that_another_call_has_just_deleted_is_no_failure(node):
    table = Table("any")
    with node.entered():
        table.write({"victim": Chain.regular([])})
        listed = table.chain_names()
        table.delete(listed)
        table.delete(listed)
        assert (listed, table.chain_names()) == ({"victim"}, set())


@pytest.mark.parametrize("lost", ["nothing", "its namespace", "its saved config"])
def test_we_delete_a_pod_that_go_added(node, lost):
    program(GO_PLUGINS / "bridge"), program("iptables")
    (saved := node.directory / "lib/cni/flannel").mkdir(parents=True)

    def add(name):
        (saved / name).write_text(json.dumps(SAVED_BY_GO, separators=(",", ":")))
        pod = node.pod(name)
        pod.address = node.plugin("ADD", SAVED_BY_GO, pod, GO_PLUGINS, PATH=PATH).address()
        return pod

    def everything():
        return node.leftovers(), node.text("iptables -t nat -S")

    live = add("live")
    before, victim = everything(), add("victim")
    assert victim.address in everything()[1]
    if lost == "its namespace":
        node.run("ip netns del victim")
        eventually(lambda: len(node.links()) == 4)
    if lost == "its saved config":
        (saved / "victim").unlink()
    node.plugin("DEL", STOCK, victim).ok()
    assert everything() == before
    assert node.pings(live.address)


def test_go_deletes_a_pod_that_we_added(node):
    program(GO_PLUGINS / "bridge")
    node.write_subnet_env()
    pod = node.attach("pod1", STOCK)
    saved = json.loads((record := node.directory / "lib/cni/flannel/pod1").read_text())
    assert saved == SAVED_BY_GO | {"ipMasq": False}
    node.plugin("DEL", saved, pod, GO_PLUGINS).ok()
    assert (node.leftovers(), list(pod.links())) == ([record], ["lo"])
