"""Going back to a version whose bridge maps no ports."""

import json

from tests.support.calls import generated_conflist, stock_conflist
from tests.support.systemd import UnbootedHost

CONFLIST = "/etc/cni/net.d/10-flannel.conflist"


def test_it_gets_a_conflist_that_chains_portmap(make_host):
    node = make_host("n1", 11, UnbootedHost)
    node.pyflannel("install", "--plugins-only")
    (mark,) = node.text(f"find {node.bin} -name version.json").split()
    first_release = json.loads(node.text(f"cat {mark}"))
    del first_release["plugins"]
    node.put(mark, json.dumps(first_release))
    node.pyflannel("install", "--no-discovery", "--no-service")
    assert json.loads(node.text(f"cat {CONFLIST}"))["plugins"] == generated_conflist()["plugins"]
    assert b"needs portmap" in node.pyflannel("install", "--rollback", check=False).stderr
    node.add_go_plugins("portmap")
    node.pyflannel("install", "--rollback")
    assert json.loads(node.text(f"cat {CONFLIST}"))["plugins"] == stock_conflist()["plugins"]
    node.run(f"test -x {node.bin}/loopback")
