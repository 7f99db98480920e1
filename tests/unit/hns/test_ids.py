"""An object that HNS returned always has an ID."""

from uuid import UUID

import pytest

import hns


def test_an_object_that_is_not_created_yet_sends_no_id():
    assert hns.Endpoint(name="web").to_json() == {"Name": "web"}
    assert hns.Endpoint(name="web", id=None).to_json() == {"Name": "web"}


def test_a_reply_without_an_id_gets_the_id_that_was_asked_for(sim, client, monkeypatch):
    made = UUID(sim.add_namespace())
    monkeypatch.setattr(sim, "read", lambda found: {"Type": "Host"})
    assert [each.id for each in client.namespaces()] == [made]
    with client.open_namespace(made) as namespace:
        assert namespace.read().id == made


def test_a_new_object_without_an_id_is_an_error(sim, client, monkeypatch):
    monkeypatch.setattr(sim, "read", lambda found: {"Type": "Host"})
    with pytest.raises(hns.HnsError, match="no ID"):
        client.create_namespace(hns.Namespace())


@pytest.mark.parametrize("written", [{}, {"ID": "oops"}, {"ID": str(UUID(int=0))}])
def test_so_is_a_listed_endpoint_without_one(client, monkeypatch, written):
    monkeypatch.setattr(client.v1, "call", lambda *_: [{"Name": "web", **written}])
    with pytest.raises(hns.HnsError, match=r"no ID.*web"):
        client.endpoint_summaries()
