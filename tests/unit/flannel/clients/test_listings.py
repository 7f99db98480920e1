"""How the Kubernetes client reads a listing, and what it asks for while watches fail."""

import json
from itertools import pairwise
from types import SimpleNamespace

import httpx2
import pytest

from flannel.clients import kubernetes, retries
from flannel.clients.kubernetes import ApiError, KubernetesClient
from flannel.clients.kubernetes_types import NODES


@pytest.fixture
def world(monkeypatch):
    world = SimpleNamespace(now=1000.0, listings=[], refusal=0)

    def sleep(seconds):
        world.now += seconds

    def answer(request):
        if "watch" in request.url.params:
            return httpx2.Response(500)
        world.listings.append((world.now, dict(request.url.params)))
        if world.refusal and "resourceVersion" in request.url.params:
            return httpx2.Response(world.refusal)
        return httpx2.Response(200, json={"metadata": {"resourceVersion": "7"}, "items": []})

    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: world.now))
    monkeypatch.setattr(retries, "workers", SimpleNamespace(sleep=sleep))
    transport = httpx2.MockTransport(answer)
    world.api = KubernetesClient(httpx2.Client(base_url="http://api.test", transport=transport))
    return world


def fail_once(world):
    with pytest.raises(ApiError, match="500"):
        list(world.api.watch(NODES, str))


@pytest.mark.parametrize("chance", [min, max])
def test_at_most_seven_listings_in_70_s_and_no_gap_above_30(world, monkeypatch, chance):
    monkeypatch.setattr(retries, "random", SimpleNamespace(uniform=chance))
    for _ in range(12):
        fail_once(world)
    times = [at - 1000 for at, _ in world.listings]
    assert sum(at <= 70 for at in times) == (7 if chance is min else 6)
    assert max(later - earlier for earlier, later in pairwise(times)) <= 30
    world.now += 61  # A watch that has worked for a while earns a listing at once.
    before = world.now
    fail_once(world)
    fail_once(world)
    assert world.now - before <= 1.5


def test_nodes_do_not_list_in_step():
    assert len({retries.Backoff(1, 20).next() for _ in range(10)}) == 10


@pytest.mark.parametrize("refusal", [410, 504])
def test_it_lists_from_the_cache_and_never_from_an_older_one(world, refusal):
    fail_once(world)
    world.refusal = refusal
    fail_once(world)
    assert [query for _, query in world.listings] == [
        {"limit": "500", "resourceVersion": "0"},
        {"resourceVersion": "7"},
        {"limit": "500"},
    ]


def client_of(chunks):
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=chunks(request)))
    return KubernetesClient(httpx2.Client(base_url="http://api.test", transport=transport))


def compact(document):
    return json.dumps(document, separators=(",", ":")).encode()


@pytest.mark.parametrize("size", [1, 7, 100, 10**6])
@pytest.mark.parametrize("is_metadata_first", [True, False])
def test_a_listing_is_the_same_wherever_it_is_cut(monkeypatch, size, is_metadata_first):
    monkeypatch.setattr(kubernetes, "_PART_BYTES", 1)
    lookalikes = {"list": [{}, {"metadata": {"name": "ghost"}}], "text": '},{"metadata":'}

    def chunks(request):
        is_first = "continue" not in request.url.params
        names = "abc" if is_first else "déf"
        items = {"items": [{"metadata": {"name": name}, "other": lookalikes} for name in names]}
        metadata = {"metadata": {"resourceVersion": "7", "continue": "more" if is_first else ""}}
        text = compact(metadata | items if is_metadata_first else items | metadata)
        return (text[at : at + size] for at in range(0, len(text), size))

    objects, is_complete = next(client_of(chunks).watch(NODES, lambda node: node.metadata.name))
    assert (list(objects), is_complete) == (list("abcdéf"), True)


def test_a_long_listing_is_decoded_as_it_arrives_and_refused_if_it_is_cut_off():
    sent = []

    def chunks(request):
        yield b'{"metadata":{},"items":['
        for number in range(1000):
            sent.append(number)
            yield compact({"metadata": {"name": f"n{number}"}, "other": " " * 7000}) + b","

    ahead = []
    with pytest.raises(ApiError, match="truncated"):
        next(client_of(chunks).watch(NODES, lambda node: ahead.append(len(sent) - len(ahead))))
    assert len(ahead) > 900
    assert max(ahead) < 100
