from types import SimpleNamespace

import pytest

from flannel.clients.kubernetes_types import Metadata, Node, NodeSpec
from flannel.policy import addresses
from flannel.tools import explain


@pytest.mark.parametrize(
    ("system", "backend", "last"),
    [("windows", "host-gw", 2), ("windows", "vxlan", 1), ("linux", "host-gw", 1)],
)
def test_which_addresses_of_its_subnet_are_the_nodes_own(system, backend, last):
    about = Metadata(
        labels={"kubernetes.io/os": system},
        annotations={"flannel.alpha.coreos.com/backend-type": backend},
    )
    node = Node(metadata=about, spec=NodeSpec(cidrs=["10.244.1.0/24"]))
    own = explain._node(SimpleNamespace(get=lambda *_: node), "n1")
    assert list(own) == [addresses.parse(f"10.244.1.{n}") for n in range(last + 1)]
