"""A bug that ends one of a daemon's threads ends the daemon, so that it is started again."""

import json

import pytest

from tests.support.hosts import MIXED_NET_CONF
from tests.support.tools import OUR_BIN

WITH_A_BUG = """
import sys
from flannel.cli import {program}
from {module} import {owner} as owner

def bug(*_, **__):
    raise KeyError("a bug")

owner.{name} = bug
sys.exit({program}.main())
"""
POLICY_WATCH = "flannel.policy.sources.Source._watch"


def broken(program, where):
    module, owner, name = where.rsplit(".", 2)
    script = WITH_A_BUG.format(program=program, module=module, owner=owner, name=name)
    return [OUR_BIN / "python", "-c", script]


@pytest.mark.parametrize(
    ("where", "flag"),
    [
        (POLICY_WATCH, "--network-policy"),
        ("cni.resident.listen_linux.Listener.connections", "--network-policy"),
        ("flannel.daemon.reporter._report_forever", "--report-status"),
        ("flannel.daemon.peer_probe.PeerProbe._probe_forever", "--healthz-port=9653"),
    ],
)
def test_flanneld(cluster, node, where, flag):
    cluster.add_node("n1", "10.244.1.0/24")
    (path := node.directory / "net-conf.json").write_text(json.dumps(MIXED_NET_CONF))
    flags = ["--kube-subnet-mgr", f"--kubeconfig-file={cluster.admin_kubeconfig}", flag]
    command = [*node.prefix, *broken("flanneld", where), f"--net-config-path={path}", *flags]
    daemon = node.daemon(command, {"NODE_NAME": "n1"})
    assert daemon.exit_code() == 1
    assert node.status()["error"] == "exited: KeyError('a bug')"


def test_serve(cluster, node):
    flags = ["--network-policy", f"--kubeconfig={cluster.admin_kubeconfig}", "--node-name=n1"]
    daemon = node.daemon([*node.prefix, *broken("pyflannel", POLICY_WATCH), "serve", *flags], {})
    assert daemon.exit_code() == 1
    daemon.says("KeyError: 'a bug'")
