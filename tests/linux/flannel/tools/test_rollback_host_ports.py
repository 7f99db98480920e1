"""Host ports through an upgrade from the first release, whose bridge maps no ports, and back."""

import json
from pathlib import Path

import pytest

from cni import daemon_status, files
from tests.support.calls import generated_conflist, stock_conflist
from tests.support.hosts import source_seen
from tests.support.systemd import UnbootedHost

CONFLIST = "/etc/cni/net.d/10-flannel.conflist"
INSTALL = ("install", "--no-discovery", "--no-service")
GATEWAY, LOCALHOST = "10.244.1.1", "127.0.0.1"
# What the first release does about pods' rules, in place of linux_rules.py's own functions.
FIRST_RELEASES_RULES = """
def delete(key, locks=()):
    POD_TABLE.delete(name for name in POD_TABLE.chain_names() if name.startswith(key))

def remove_stale_rules(*arguments):
    pass
"""


def install_first_release(node):
    """Install this version, and make its copy behave as the first release."""
    node.pyflannel("install", "--plugins-only")
    (mark,) = node.text(f"find {node.bin} -name version.json").split()
    first_release = json.loads(node.text(f"cat {mark}"))
    del first_release["plugins"]
    node.put(mark, json.dumps(first_release))
    rules = mark.replace("version.json", "lib/cni/attach/linux_rules.py")
    node.put(rules, node.text(f"cat {rules}") + FIRST_RELEASES_RULES)


@pytest.fixture
def node(make_host):
    host = make_host("n1", 11, UnbootedHost)
    install_first_release(host)
    host.write_subnet_env()
    return host


@pytest.fixture
def outside(make_host):
    return make_host("outside", 100)


def conflist(node):
    return json.loads(node.text(f"cat {CONFLIST}"))


def add(node, name, port, **keys):
    """As a runtime does, with the conflist that the node has at that moment."""
    pod = node.pod(name)
    pod.port = port
    pod.wanted = {
        "portMappings": [{"hostPort": port, "containerPort": 80, "protocol": "tcp"} | keys]
    }
    pod.address = node.cnitool("add", conflist(node), pod, pod.wanted).address()
    return pod


def delete(node, pod):
    node.cnitool("del", conflist(node), pod, pod.wanted).ok()
    rules = node.rules() + node.text("iptables-save")
    assert (str(pod.port) in rules, pod.address in rules) == (False, False), rules


def seen(client, pod, host):
    return source_seen(client, pod, via=(host, pod.port), port=80)


def assert_reachable(node, outside, *pods):
    for pod in pods:
        assert seen(outside, pod, node.address) == outside.address
        assert seen(node, pod, node.address) == node.address
        assert seen(node, pod, LOCALHOST) == GATEWAY
        assert seen(pod, pod, node.address) == GATEWAY


def localnet(node):
    """Whether route_localnet is on, and whether its guard is there."""
    is_on = node.text("sysctl -n net.ipv4.conf.cni0.route_localnet") == "1\n"
    return is_on, 'ip daddr 127.0.0.0/8 meta iifkind "bridge" drop' in node.rules()


def test_an_upgrade_and_a_rollback(node, outside):
    node.add_go_plugins("portmap")
    node.put(CONFLIST, json.dumps(stock_conflist("1.0.0")))
    old, lasting = add(node, "old", 8001), add(node, "lasting", 8002)

    node.pyflannel(*INSTALL)
    chained = add(node, "chained", 8003)
    assert_reachable(node, outside, old, chained)
    node.run(f"rm {CONFLIST}")
    node.pyflannel(*INSTALL)
    assert conflist(node)["plugins"] == generated_conflist()["plugins"]
    new = add(node, "new", 8004)
    assert_reachable(node, outside, old, chained, new)
    delete(node, old)

    node.pyflannel("install", "--rollback")
    assert conflist(node)["plugins"] == stock_conflist()["plugins"]
    later = add(node, "later", 8005)
    assert_reachable(node, outside, lasting, chained, new, later)
    delete(node, new)
    heir = add(node, "heir", new.port)
    assert_reachable(node, outside, heir)
    for pod in (lasting, chained, later, heir):
        delete(node, pod)
    assert localnet(node) == (True, True)


def test_a_rollback_of_a_node_without_portmap_and_a_second_upgrade(node, outside):
    node.pyflannel(*INSTALL)
    web, gone = add(node, "web", 8001), add(node, "gone", 8002)
    private = add(node, "private", 8003, hostIP=LOCALHOST)
    assert b"needs portmap" in node.pyflannel("install", "--rollback", check=False).stderr
    node.add_go_plugins("portmap")
    node.pyflannel("install", "--rollback")
    node.run(f"test -x {node.bin}/loopback")
    assert_reachable(node, outside, web)
    assert seen(node, private, LOCALHOST) == GATEWAY
    with pytest.raises(ConnectionRefusedError):
        seen(outside, private, node.address)
    delete(node, gone)
    assert localnet(node) == (True, True)
    chained = add(node, "chained", 8004)

    node.pyflannel("install", "--rollback")  # Forward again.
    assert_reachable(node, outside, web, chained)
    for pod in (web, private):
        delete(node, pod)
    assert_reachable(node, outside, chained)
    assert localnet(node) == (True, True)
    delete(node, chained)
    delete(node, add(node, "last", 8005))
    assert localnet(node) == (False, False)


def test_a_rollback_waits_for_what_would_spoil_it_and_keeps_a_pods_own_nat(node, outside):
    node.pyflannel(*INSTALL)
    spared = {"Type": "OutBoundNAT", "ExceptionList": [f"{outside.address}/32"]}
    delegate = {"type": "win-overlay", "policies": [{"name": "EndpointPolicy", "value": spared}]}
    config = {"cniVersion": "1.0.0", "name": "cbr0", "type": "flannel", "delegate": delegate}
    node.bin = Path(node.bin)
    exempt = node.attach("exempt", config)
    masked = node.attach("masked", config | {"delegate": {"type": "win-overlay"}})
    outside.run(f"ip route add 10.244.1.0/24 via {node.address}")
    node.add_go_plugins("portmap")

    assert b"would rewrite the table" in node.pyflannel("install", "--rollback", "--dry-run").stdout

    def refusal():
        before = node.snapshot()
        done = node.pyflannel("install", "--rollback", check=False)
        assert node.snapshot() == before
        return done.stderr.decode()

    with files.locked(daemon_status.lock_beside(str(node.subnet_file))):
        assert "flanneld is running" in refusal()
    record = next(node.directory.glob("run/flannel/pods/*/net*.json"))
    aside = record.rename(node.directory / "record")
    assert "has lost its record" in refusal()
    aside.rename(record)

    node.pyflannel("install", "--rollback")
    assert source_seen(exempt, outside) == exempt.address
    assert source_seen(masked, outside) == node.address
    for pod in (exempt, masked):
        node.plugin("DEL", config, pod).ok()
    assert "chain" not in node.rules()


def test_a_rollback_keeps_a_conflist_if_the_old_one_was_moved_away(node):
    node.add_go_plugins("portmap")
    node.pyflannel(*INSTALL)
    node.pyflannel("install", "--rollback")  # Now the first release has a conflist from `install`.
    node.run(f"rm {CONFLIST}")
    node.pyflannel(*INSTALL)
    node.pyflannel("install", "--rollback")
    assert conflist(node)["plugins"] == stock_conflist()["plugins"]
