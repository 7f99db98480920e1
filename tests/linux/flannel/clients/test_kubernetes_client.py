"""The client and the follower with a kind that is not a Node, on a real kube-apiserver."""

import pytest

from flannel.clients import kubeconfig
from flannel.clients.follower import Follower, apply
from flannel.clients.kubernetes import ApiError
from flannel.clients.kubernetes_types import CONFIG_MAPS
from tests.support.tools import eventually

MAPS = CONFIG_MAPS.within("kube-public")


@pytest.fixture
def api(cluster):
    for name, colour in (("a", "red"), ("b", "blue"), ("c", "red")):
        metadata = {"name": name, "labels": {"colour": colour}}
        cluster.request("POST", MAPS.path(), {"metadata": metadata, "data": {"value": name}})
    with kubeconfig.connect(str(cluster.admin_kubeconfig)) as client:
        yield client
    cluster.request("DELETE", MAPS.path())


def test_a_selector_holds_on_every_page(api, monkeypatch):
    monkeypatch.setattr("flannel.clients.kubernetes._PAGED", {"limit": "1"})
    assert [each.data["value"] for each in api.list(MAPS, "colour=red")] == ["a", "c"]


def test_a_refusal_has_its_status_and_names_the_object(api, cluster):
    with pytest.raises(ApiError, match="cannot read the ConfigMap kube-public/d at") as absent:
        api.get(MAPS, "d")
    with kubeconfig.connect(str(cluster.kubeconfig)) as node, pytest.raises(ApiError) as forbidden:
        node.get(MAPS, "a")
    assert (absent.value.status, forbidden.value.status) == (404, 403)


def test_a_follower_keeps_up_with_any_kind_of_object(api, cluster):
    known, problems = {}, []
    follower = Follower(lambda: api.watch(MAPS, lambda each: each.data["value"]), problems.append)

    def reaches(**values):
        apply(follower.inbox.take(0.1), known)
        return known == {f"kube-public/{name}": value for name, value in values.items()}

    follower.start()
    try:
        eventually(lambda: reaches(a="a", b="b", c="c"))
        api.patch(MAPS, "a", {"data": {"value": "new"}})
        cluster.request("DELETE", MAPS.path("b"))
        eventually(lambda: reaches(a="new", c="c"))
    finally:
        follower.stop()
    assert problems == []
