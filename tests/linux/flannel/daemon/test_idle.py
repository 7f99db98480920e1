"""An idle daemon compares no peer, lists no sender and starts no program."""

import time

from tests.support.hosts import entries
from tests.support.policy_lab import reader_kubeconfig
from tests.support.tools import OUR_BIN

PEERS = [(f"10.244.{n}.0/24", f"192.0.2.1{n}", f"02:00:00:00:00:0{n}") for n in (2, 3)]
TRACED = """
import sys
from flannel.backends.linux import LinuxBackend, tunnel_guard
from flannel.cli.flanneld import main
from flannel.daemon import loop
from flannel.daemon.reconcile import Reconciler
from flannel.policy.linux import LinuxEnforcer
from vxlan.firewall import iptables
from vxlan.firewall.nftables import Table
from vxlan.firewall.tunnel_filter import TunnelFilter

def trace(owner, name):
    def traced(*arguments, method=getattr(owner, name)):
        result = method(*arguments)
        sys.stderr.write(f"<{name}>\\n")
        return result
    setattr(owner, name, traced)

trace(LinuxBackend, "sync"), trace(Reconciler, "reconcile"), trace(Table, "run")
trace(TunnelFilter, "nodes"), trace(TunnelFilter, "renew"), trace(iptables, "_output")
trace(LinuxEnforcer, "_has_rules"), trace(LinuxEnforcer, "audit")
loop.RESYNC_SECONDS = tunnel_guard._RENEW_SECONDS = 0.2
sys.exit(main())
"""


def test_only_a_change_from_outside_causes_a_comparison(cluster, node, tmp_path):
    cluster.add_node("n1", "10.244.1.0/24")
    cluster.add_peer("n2", *PEERS[0])
    node.run("ip link add other up type bridge")
    (path := node.directory / "net-conf.json").write_text(
        '{"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan", "VNI": 4096}}'
    )
    flags = ["--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}", "--iptables-resync=1"]
    reader = reader_kubeconfig(cluster, tmp_path)
    flags += ["--network-policy", f"--network-policy-kubeconfig={reader}"]
    command = [*node.prefix, OUR_BIN / "python", "-c", TRACED, f"--net-config-path={path}", *flags]
    daemon = node.daemon(command, {"NODE_NAME": "n1"}).ready().says("<nodes>")

    def work_during_passes(action=lambda: None):
        start, began = len(daemon.log()), time.monotonic()
        action()
        for mark in ("<reconcile>", "<renew>"):
            daemon.until(lambda mark=mark: daemon.log()[start:].count(mark) >= 5)
        daemon.until(lambda: time.monotonic() - began > 1)  # Two checks of the rules.
        daemon.until(lambda: daemon.log()[start:].count("<audit>") >= 2)
        work = ("sync", "nodes", "run", "_output", "_has_rules")
        return {name for name in work if f"<{name}>" in daemon.log()[start:]}

    daemon.until(lambda: not work_during_passes())
    assert not work_during_passes(lambda: node.run("ip addr add 10.96.0.7/32 dev other"))
    assert not work_during_passes(lambda: cluster.add_peer("n3", *PEERS[1]))
    daemon.until(lambda: node.peers() == entries(*PEERS))
    assert PEERS[1][1] in node.rules()
    assert "sync" in work_during_passes(lambda: node.run(f"ip route del {PEERS[0][0]}"))
    assert node.peers() == entries(*PEERS)
    work = work_during_passes(lambda: node.run("nft add table inet other"))
    assert work == {"nodes", "_output", "_has_rules"}


def test_flanneld_does_not_load_pyroute2(cluster, node):
    cluster.add_node("n1", "10.244.1.0/24")
    store = ["--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}"]
    log = node.flanneld(*store, PYTHONPROFILEIMPORTTIME="1").ready().log()
    assert "vxlan.vtep" in log
    assert "pyroute2" not in log
