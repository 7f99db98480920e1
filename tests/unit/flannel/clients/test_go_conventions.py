"""TLS, proxies and kubeconfig keys, as client-go has them. The servers are on loopback."""

import base64
import json
import os
import ssl
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import pytest

import flannel
from flannel.clients import kubeconfig, proxies
from flannel.clients.kubernetes_types import NODES
from flannel.errors import FlannelError, SetupError
from tests.support.hosts import run
from tests.support.tools import program

PROXY = "http://127.0.0.1:3128"
TELLS_ITS_INPUT = """import json, os
print(json.dumps({"status": {"token": os.environ["KUBERNETES_EXEC_INFO"].encode().hex()}}))"""
EXEC = {"apiVersion": "v1", "command": sys.executable, "args": ["-c", TELLS_ITS_INPUT]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"metadata": {}, "kvs": [{"value": "e30="}]}')

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pki")
    issuers = {"root": None, "other": None, "middle": "root", "server": "middle", "client": "root"}
    for name, issuer in issuers.items():
        run(
            f"{program('openssl')} req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
            f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key "
            f"-out {name}.crt" + (f" -CA {issuer}.crt -CAkey {issuer}.key" if issuer else ""),
            cwd=directory,
        )
    return directory


@pytest.fixture
def serve(pki):
    def serve(scheme="https", *, wants_certificate=False):
        server = cleanup.enter_context(HTTPServer(("127.0.0.1", 0), Handler))
        server.seen, server.url = [], f"{scheme}://127.0.0.1:{server.server_port}"
        if scheme == "https":
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pki / "root.crt")
            tls.load_cert_chain(pki / "server.crt", pki / "server.key")
            tls.verify_mode = ssl.CERT_REQUIRED if wants_certificate else ssl.CERT_NONE
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        cleanup.callback(server.shutdown)
        return server

    with ExitStack() as cleanup:
        yield serve


@pytest.fixture
def connect(tmp_path, pki):
    def connect(url, user=None, cluster=None):
        cluster = {"server": url, "certificate-authority": f"{pki}/middle.crt"} | (cluster or {})
        document = {
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u", "namespace": "n"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user}, {"name": "unused", "user": {"exec": {}}}],
        }
        (path := tmp_path / "kubeconfig").write_text(json.dumps(document))
        return cleanup.enter_context(kubeconfig.connect(str(path)))

    with ExitStack() as cleanup:
        yield connect


@pytest.fixture(params=["kubernetes", "etcd"])
def ask(request, connect):
    def ask(url, cafile=None):
        if request.param == "etcd":
            flannel.EtcdStore([url], cafile=cafile and str(cafile)).net_conf()
        else:
            connect(url, cluster={"certificate-authority": cafile and str(cafile)}).get(NODES, "n")

    return ask


@pytest.fixture
def headers(serve, connect):
    def sent_for(user=None, cluster=None):
        server = serve()
        connect(server.url, user, cluster).get(NODES, "n")
        return server.seen[0].headers

    return sent_for


@pytest.mark.parametrize(
    ("before", "encoding"),
    [
        ("", "ascii"),
        ("# Autorité\n", "utf-8"),
        ("# Autorité\n", "latin-1"),
        ("", "utf-8-sig"),
        ("", "utf-16"),
        ("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n", "ascii"),
    ],
)
def test_an_intermediate_is_trusted_however_it_was_saved(
    ask, serve, pki, tmp_path, before, encoding
):
    content = before + (pki / "other.crt").read_text() + (pki / "middle.crt").read_text()
    (tmp_path / "ca").write_text(content, encoding, newline="\r\n")
    ask((server := serve()).url, tmp_path / "ca")
    assert len(server.seen) == 1


def test_another_authority_and_a_file_with_none_are_refused(ask, serve, pki):
    with pytest.raises(FlannelError, match="certificate verify failed"):
        ask(serve().url, pki / "other.crt")
    with pytest.raises(SetupError, match="holds no PEM certificate"):
        ask(serve().url, pki / "middle.key")


def test_an_inline_certificate_needs_no_disk(serve, connect, pki, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "/dev/full")
    user = {
        f"client-{part}-data": base64.b64encode((pki / name).read_bytes()).decode()
        for part, name in (("certificate", "client.crt"), ("key", "client.key"))
    }
    server = serve(wants_certificate=True)
    connect(server.url, user | {"exec": EXEC}).get(NODES, "n")
    assert "Authorization" not in server.seen[0].headers  # With a certificate, no plugin is run.


@pytest.mark.parametrize(
    ("server", "no_proxy", "is_direct"),
    [
        ("10.96.0.1", "", False),
        ("10.96.0.1", "example.test, 10.96.0.0/12", True),
        ("10.96.0.1", "10.100.7.7/12", True),
        ("10.96.0.1", "10.0.0.0/16,fd00::/8,junk/8,0.1,.1,:,,", False),
        ("10.96.0.1", "10.96.0.1:443", True),
        ("10.96.0.1:6443", "10.96.0.1:443", False),
        ("10.96.0.1", "a,*", True),
        ("[fd00::1]", "fd00::/8", True),
        ("[fd00::1]", "FD00:0::1", True),
        ("[fd00::1]:6443", "[fd00::1]:6443", True),
        ("[fd00::1]:6443", "[fd00::1]:443", False),
        ("api.example.test", "EXAMPLE.test", True),
        ("api.example.test", "*.example.test:443", True),
        ("api.example.test", "ample.test,10.0.0.0/8", False),
        ("example.test", "example.test", True),
        ("example.test", ".example.test", False),
        ("localhost:6443", "", True),
        ("127.0.0.53", "", True),
        ("[::1]", "", True),
    ],
)
def test_no_proxy(monkeypatch, server, no_proxy, is_direct):
    monkeypatch.setenv("https_proxy", PROXY)
    monkeypatch.setenv("no_proxy", no_proxy)
    proxy = proxies.from_environment(httpx2.URL(f"https://{server}"), "https")
    assert proxy == ("" if is_direct else PROXY)


@pytest.mark.parametrize(
    ("variables", "proxy"),
    [
        ({"ALL_PROXY": PROXY, "HTTP_PROXY": PROXY}, ""),
        ({"HTTPS_PROXY": "127.0.0.1:3128", "https_proxy": "http://127.0.0.1:1"}, PROXY),
        ({"HTTPS_PROXY": "", "https_proxy": PROXY}, PROXY),
    ],
)
def test_which_variable_counts(monkeypatch, variables, proxy):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert proxies.from_environment(httpx2.URL("https://10.96.0.1"), "https") == proxy


def test_the_http_library_chooses_no_proxy_of_its_own(ask, serve, monkeypatch):
    server, proxy = serve("http"), serve("http")
    # Where Python looks when the environment has no proxy: on Windows, in the registry.
    monkeypatch.setattr("httpx2._utils.getproxies", lambda: {"all": proxy.url})
    ask(server.url)
    assert (len(server.seen), proxy.seen) == (1, [])


def test_requests_go_through_the_proxy_and_a_bad_one_is_named(lan, ask, serve, monkeypatch):
    proxy = serve("http")
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, proxy.url)
    ask("http://192.0.2.1:1")
    assert proxy.seen[0].path.startswith("http://192.0.2.1:1/")
    for name in ("HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, "socks5://u:s3cret@127.0.0.1:1")
    with pytest.raises(SetupError, match=r"_PROXY: '127\.0\.0\.1:1' is not a URL like http:"):
        ask("http://192.0.2.1:1")


@pytest.mark.parametrize(
    "user",
    [{"token": "t"}, {"username": "u", "password": "p"}, {"exec": EXEC}],
    ids=lambda u: min(u),
)
def test_credentials_are_sent_only_over_tls(serve, connect, caplog, user):
    for scheme in ("https", "http"):
        server = serve(scheme)
        connect(server.url, user).get(NODES, "n")
        assert ("Authorization" in server.seen[0].headers) == (scheme == "https")
        assert ("sending no credentials" in caplog.text) == (scheme == "http")


def test_impersonation(headers, caplog):
    extra = {"Example.test/Scope": ["a", "b"]}
    sent = headers({"as": "zoë", "as-uid": 7, "as-groups": ["g", "h"], "as-user-extra": extra})
    assert [(name[12:], value) for name, value in sent.items() if "Impersonate-" in name] == [
        ("User", "zoë".encode().decode("latin-1")),
        ("Uid", "7"),
        ("Group", "g"),
        ("Group", "h"),
        ("Extra-Example.test%2FScope", "a"),
        ("Extra-Example.test%2FScope", "b"),
    ]
    assert "no effect" not in caplog.text


def test_an_exec_plugin_is_told_of_the_cluster_only_if_it_asks(headers, pki):
    own = {"name": "client.authentication.k8s.io/exec", "extension": {"Audience": 5}}

    def told(**keys):
        sent = headers({"exec": EXEC | keys}, {"extensions": [own], "disable-compression": True})
        assert sent["Accept-Encoding"] == "identity"
        return json.loads(bytes.fromhex(sent["Authorization"].split()[1]))["spec"]

    assert told(interactiveMode="IfAvailable") == {"interactive": False}
    cluster = told(provideClusterInfo=True)["cluster"]
    assert cluster.pop("server").startswith("https://127.0.0.1:")
    authority = base64.b64decode(cluster.pop("certificate-authority-data"))
    assert authority == (pki / "middle.crt").read_bytes()
    assert cluster == {"disable-compression": True, "config": {"Audience": 5}}


@pytest.mark.parametrize(
    ("user", "problem"),
    [
        ({"as-groups": ["g"]}, "need a user in `as`"),
        ({"exec": EXEC | {"interactiveMode": "Always"}}, "interactiveMode is Always"),
        (
            {"exec": EXEC | {"command": "./absent", "installHint": "Get\nit."}},
            r"absent: .* Get it\.",
        ),
        ({"tokenFile": "absent"}, "cannot read the token"),
    ],
)
def test_what_cannot_be_honoured_is_named(headers, user, problem):
    with pytest.raises(FlannelError, match=problem):
        headers(user)


def test_a_key_with_no_effect_is_named_without_its_value(headers, caplog):
    headers({"token:s3cret": None, "exec": EXEC | {"timeout": 1}}, {"ca": "x"})
    warned = [each.args[0] for each in caplog.records if "no effect" in each.msg]
    assert warned == ["token", "timeout", "ca"]


def test_the_last_token_serves_while_its_file_is_away(serve, connect, tmp_path):
    server, token = serve(), tmp_path / "token"
    api = connect(server.url, {"tokenFile": "token", "token": "inline"})
    for change in (lambda: None, lambda: token.write_text("rotated"), token.unlink):
        change()
        api.get(NODES, "n")
    sent = [each.headers["Authorization"].split()[1] for each in server.seen]
    assert sent == ["inline", "rotated", "rotated"]
