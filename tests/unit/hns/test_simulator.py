"""`hns.testing`, as another agent's tests use it."""

import pytest

import hns
from flannel import build
from hns.testing import Simulator


def test_clients_share_their_own_simulators_objects():
    simulator = Simulator()
    made = simulator.client().create_namespace(hns.Namespace())
    assert simulator.client().namespaces() == [made]
    assert Simulator().client().namespaces() == []


def test_a_call_fails_as_often_as_asked_and_changes_nothing():
    simulator = Simulator()
    client = simulator.client()
    simulator.fail("HcnCreateNamespace", 0x800706BA, skip=1, times=2)
    client.create_namespace(hns.Namespace())
    for _ in range(2):
        with pytest.raises(hns.UnavailableError):
            client.create_namespace(hns.Namespace())
    client.create_namespace(hns.Namespace())
    assert len(client.namespaces()) == 2


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(["create_endpoint"], "HcnCreateEndpoint"), (["HNSCall", 5], "0x5 is not a failure")],
)
def test_a_failure_that_could_never_happen_is_refused(arguments, named):
    with pytest.raises(ValueError, match=named):
        Simulator().fail(*arguments)


def test_a_request_that_it_cannot_read_is_an_error():
    with pytest.raises(hns.HnsError, match="VirtualNetwork"):
        Simulator().client().v1.call("POST", "/endpoints/", {"Name": "web"})


def test_nodes_do_not_get_it():
    copied = [path.as_posix() for path in build.sources()]
    assert "hns/client.py" in copied
    assert [path for path in copied if "testing" in path] == []
