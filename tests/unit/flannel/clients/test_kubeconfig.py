"""Which of a kubeconfig's credentials is sent."""

import json

import httpx2
import pytest

from flannel.clients import http, kubeconfig
from flannel.clients.kubernetes_types import NODES
from flannel.errors import SetupError

BASIC = {"username": "u", "password": "p"}
EXEC = {"exec": {"apiVersion": "v1", "command": "absent"}}


@pytest.fixture
def authorization(tmp_path, monkeypatch):
    def answer(request):
        name = request.headers.get("Authorization", "anonymous")
        return httpx2.Response(200, json={"metadata": {"name": name}})

    def client(tls, url, proxy):
        return httpx2.Client(base_url=url, transport=httpx2.MockTransport(answer))

    def sent_for(user, **changes):
        document = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": "https://127.0.0.1"}}],
            "users": [{"name": "u", "user": user}],
        }
        (path := tmp_path / "kubeconfig").write_text(json.dumps(document | changes))
        with kubeconfig.connect(str(path)) as api:
            return api.get(NODES, "n1").metadata.name

    monkeypatch.setattr(http, "client", client)
    (tmp_path / "token").write_text("from-file\n")
    return sent_for


@pytest.mark.parametrize(
    ("user", "sent"),
    [
        ({"tokenFile": "token", "token": "t", **EXEC, **BASIC}, "Bearer from-file"),
        ({"token": "t\n", **EXEC, **BASIC}, "Bearer t"),
        (BASIC, "Basic dTpw"),
        ({"username": "u"}, "anonymous"),
        ({}, "anonymous"),
    ],
)
def test_the_first_credential_in_order_is_sent(authorization, user, sent):
    assert authorization(user) == sent


@pytest.mark.parametrize(
    ("user", "changes", "problem"),
    [
        ({"auth-provider": {"name": "gcp"}}, {}, "auth-provider not supported"),
        ({}, {"current-context": None}, "no current-context is set"),
        ({}, {"users": []}, "not a complete kubeconfig: 'u' is missing"),
        ({}, {"clusters": "c"}, "not a valid kubeconfig"),
        ({"exec": {"apiVersion": "v1"}}, {}, "missing required field `command`"),
    ],
)
def test_what_cannot_be_used_is_named(authorization, user, changes, problem):
    with pytest.raises(SetupError, match=problem):
        authorization(user, **changes)
