"""From drift to repair on a running node, with 50 peers. Needs root."""

import pytest

from tests.support.tools import eventually

PEER_COUNT = 50
DRIFTS = {
    "VTEP deleted": ("ip link del flannel.4096", "ip route", "onlink"),
    "routes flushed": ("ip route flush dev flannel.4096", "ip route", "onlink"),
    "rules flushed": ("nft flush ruleset", "iptables-save", "-A FLANNEL-"),
}


@pytest.mark.benchmark(group="from drift to repair")
@pytest.mark.parametrize("drift", DRIFTS)
def test_repair(benchmark, node, drift):
    entries = (
        f"- {{name: n{n}, podCIDR: 10.244.{n}.0/24, publicIP: 192.0.2.{10 + n}}}\n"
        for n in range(1, PEER_COUNT + 2)
    )
    (nodes := node.directory / "nodes.yaml").write_text("nodes:\n" + "".join(entries))
    node.flanneld(f"--nodes-file={nodes}", "--ip-masq").ready()
    damage, listing, mark = DRIFTS[drift]
    before = node.text(listing).count(mark)

    def repaired():
        node.run(damage)
        eventually(lambda: node.text(listing).count(mark) == before)

    benchmark.pedantic(repaired, rounds=5)
    assert len(node.peers()[0]) == PEER_COUNT
