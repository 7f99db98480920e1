"""The Kubernetes store's credentials and its watch, on a real kube-apiserver."""

import base64
import itertools
import json
import socketserver
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler
from ipaddress import ip_address, ip_network

import pytest

import flannel
from tests.support.hosts import LAN_ADDRESS, MIXED_NET_CONF, entries
from tests.support.kubernetes import ACCOUNTS, URL, annotations

PEER = ("10.244.2.0/24", "192.0.2.12", "02:00:00:00:00:02")
# Answers with the file's content, and counts its runs.
EXEC_PLUGIN = """
import json, os, pathlib, sys
info = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
here = pathlib.Path(os.environ["HERE"])
with open(here / "runs", "a") as runs:
    runs.write("x")
print(json.dumps(info | {"status": json.loads((here / "status").read_text())}))
"""


@pytest.fixture
def store_as(cluster, tmp_path):
    cluster.add_node("n1", "10.244.1.0/24")

    def make(user, server=(), **options):
        config = json.loads(cluster.kubeconfig.read_text())
        config["users"][0]["user"] = user
        config["clusters"][0]["cluster"].update(server)
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        return flannel.KubernetesStore(str(tmp_path / "kubeconfig"), **options)

    return make


def listed(store):
    return list(next(store.watch()).leases)


def flannels_certificate(cluster):
    user = json.loads(cluster.kubeconfig.read_text())["users"][0]["user"]
    return [
        base64.b64decode(user[f"client-{part}-data"]).decode() for part in ("certificate", "key")
    ]


def test_a_rotated_token_is_read_again(cluster, store_as, tmp_path):
    (path := tmp_path / "token").write_text("expired")
    store = store_as({"tokenFile": "token"})
    with pytest.raises(flannel.FlannelError, match="401"):
        listed(store)
    path.write_text(cluster.token())
    assert listed(store) == ["n1"]


def test_a_rotated_token_is_used_though_the_old_one_still_works(cluster, store_as, tmp_path):
    (path := tmp_path / "token").write_text(cluster.token())
    store = store_as({"tokenFile": "token"})
    assert listed(store) == ["n1"]
    path.write_text("unknown")
    with pytest.raises(flannel.FlannelError, match="401"):
        listed(store)


def test_the_server_is_verified_under_tls_server_name(store_as):
    with pytest.raises(flannel.FlannelError, match=r"not valid for 'api\.test'"):
        listed(store_as({}, {"tls-server-name": "api.test"}))


def test_requests_go_through_proxy_url(store_as):
    with scripted(page("a")) as (url, asked):
        server = f"http://{LAN_ADDRESS}:1"
        assert listed(store_as({}, {"server": server, "proxy-url": url})) == ["a"]
    assert asked[0].startswith(f"{server}/api/v1/nodes")


def test_no_credential_reaches_the_log_or_the_status(cluster, node, store_as, tmp_path):
    with_password = URL.replace("://", "://user:s3cret@")
    store_as({"token": "s3cret"})
    for flags in (
        ["--kube-subnet-mgr", f"--kubeconfig-file={tmp_path}/kubeconfig"],
        ["--kube-subnet-mgr", f"--kube-api-url={with_password}"],
        [f"--etcd-endpoints={with_password}", "--etcd-username=u", "--etcd-password=s3cret"],
    ):
        daemon = node.flanneld(*flags).says(f" at {LAN_ADDRESS}:6443")
        daemon.stop()
        assert "s3cret" not in daemon.log() + json.dumps(node.status())


def test_an_annotation_past_the_limit_is_that_peers_fault_alone(cluster, node):
    cluster.add_node("n1", "10.244.1.0/24")
    cluster.add_peer("n2", *PEER)
    cluster.add_peer("n3", "10.244.3.0/24", "192.0.2.13", " " * 200_000)
    daemon = node.flanneld("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}").ready()
    daemon.says("n3 is left out: its backend data is larger than the limit of 8 KiB")
    assert node.peers() == entries(PEER)


def test_a_rotated_certificate_is_read_again(cluster, store_as, tmp_path):
    untrusted = (cluster.kubeconfig.with_name(f"api.{part}").read_text() for part in ("crt", "key"))
    (path := tmp_path / "current.pem").write_text("".join(untrusted))
    store = store_as({"client-certificate": "current.pem", "client-key": "current.pem"})
    with pytest.raises(flannel.FlannelError, match="401"):
        listed(store)
    path.write_text("".join(flannels_certificate(cluster)))
    assert listed(store) == ["n1"]


@pytest.mark.parametrize("kind", ["token", "expiring token", "certificate"])
def test_an_exec_plugin_is_run_when_its_credential_has_run_out(cluster, store_as, tmp_path, kind):
    certificate, key = flannels_certificate(cluster)
    status = {
        "token": {"token": cluster.token()},
        "expiring token": {"token": cluster.token(), "expirationTimestamp": "2001-01-01T00:00:00Z"},
        "certificate": {"clientCertificateData": certificate, "clientKeyData": key},
    }
    (tmp_path / "status").write_text('{"token": "revoked"}')
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable}
    plugin |= {"args": ["-c", EXEC_PLUGIN], "env": [{"name": "HERE", "value": str(tmp_path)}]}
    store = store_as({"exec": plugin | {"interactiveMode": "Never"}})
    with pytest.raises(flannel.FlannelError, match="401"):
        listed(store)
    (tmp_path / "status").write_text(json.dumps(status[kind]))
    assert listed(store) == listed(store) == ["n1"]
    assert len((tmp_path / "runs").read_text()) == (3 if kind == "expiring token" else 2)


def test_a_watch_that_dies_silently_is_replaced_and_misses_nothing(cluster, node):
    cluster.add_node("n1", "10.244.1.0/24")
    daemon = node.flanneld("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}").ready()
    (connection,) = daemon.until(
        lambda: node.text("ss -Htn state established dport 6443").splitlines()
    )
    port = connection.split()[2].rpartition(":")[2]
    chain = f"chain input {{ type filter hook input priority 0; tcp dport {port} drop; }};"
    node.run(["nft", f"table ip dead {{ {chain} }}"])
    cluster.add_peer("n2", *PEER)
    daemon.until(lambda: node.peers() == entries(PEER), 60)
    assert "WARNING" not in daemon.log()


def test_the_node_is_found_through_its_pod_and_the_url_can_be_given(cluster, node):
    cluster.add_node("n1", "10.244.1.0/24")
    cluster.mount_service_account(node.directory / "run/secrets/kubernetes.io/serviceaccount")
    names = {"NODE_NAME": "", "POD_NAME": "flannel-x", "POD_NAMESPACE": "kube-system"}
    daemon = node.flanneld("--kube-subnet-mgr", f"--kube-api-url={URL}", **names)
    daemon.says("cannot read the pod kube-system/flannel-x")
    spec = {"nodeName": "n1", "containers": [{"name": "c", "image": "none"}]}
    pods = ACCOUNTS.replace("serviceaccounts", "pods")
    cluster.request("POST", pods, {"metadata": {"name": "flannel-x"}, "spec": spec})
    daemon.ready()
    cluster.request("DELETE", f"{pods}/flannel-x", {"gracePeriodSeconds": 0})
    assert cluster.published("n1")


@contextmanager
def scripted(*replies):
    """An API server's worse moments, which a real one cannot be made to have on cue."""
    asked, replies = [], list(replies)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            code, *documents = replies.pop(0) if replies else (503,)
            self.send_response(code)
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write("".join(f"{json.dumps(each)}\n" for each in documents).encode())

        def do_PATCH(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with socketserver.TCPServer((LAN_ADDRESS, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://{LAN_ADDRESS}:{server.server_address[1]}", asked
        server.shutdown()


def page(name, created="2026-01-02T00:00:00Z", **metadata):
    node = {"metadata": {"name": name, "creationTimestamp": created}}
    return 200, {"metadata": {"resourceVersion": "5", **metadata}, "items": [node]}


def test_retry_after_keeps_the_pages_read_so_far_and_the_oldest_node_comes_first(lan):
    older = page("b", "2026-01-01T00:00:00Z")
    with scripted(page("a", **{"continue": "more"}), (429,), (503,), older) as (url, asked):
        assert listed(flannel.KubernetesStore(api_url=url)) == ["b", "a"]
    assert ["continue=more" in path for path in asked] == [False, True, True, True]


def test_a_listing_that_goes_on_past_the_limit_is_refused(lan, monkeypatch):
    monkeypatch.setattr("flannel.clients.kubernetes.MOST_ITEMS", 2)
    with (
        scripted(*[page("a", **{"continue": "more"})] * 9) as (url, _),
        pytest.raises(flannel.FlannelError, match="more Nodes than the limit of 2"),
    ):
        listed(flannel.KubernetesStore(api_url=url))


@pytest.mark.parametrize("gone", [(410,), (200, {"type": "ERROR", "object": {"code": 410}})])
def test_a_bookmark_moves_the_watch_on_and_410_brings_a_new_listing(lan, monkeypatch, caplog, gone):
    monkeypatch.setattr("flannel.clients.http.QUIET_SECONDS", 1e-9)  # So no watch ends too soon.
    monkeypatch.setattr("flannel.clients.http.watch_timeout", lambda seconds: 5)
    bookmark = {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "9"}}}
    with (
        scripted(page("a"), (200, bookmark), gone, page("b"), (410,)) as (url, asked),
        closing(flannel.follow(flannel.KubernetesStore(api_url=url))) as changes,
    ):
        assert [(name, bool(lease)) for name, lease in (next(changes) for _ in range(3))] == [
            ("a", True),
            ("a", False),
            ("b", True),
        ]
    assert ("resourceVersion=5" in asked[1], "resourceVersion=9" in asked[2]) == (True, True)
    assert caplog.text == ""


@pytest.mark.parametrize("count", [5001, 20000])
def test_a_very_large_cluster_needs_no_tuning(node, count):
    subnets = itertools.islice(ip_network("10.0.0.0/8").subnets(new_prefix=24), count + 1)
    nodes = [
        {
            "metadata": {
                "name": f"n{number}",
                "annotations": annotations(
                    str(ip_address("172.16.0.0") + number), f"02:00:{s[0].packed.hex(':')}"
                ),
            },
            "spec": {"podCIDR": str(s)},
        }
        for number, s in enumerate(subnets, 1)
    ]
    nodes[0]["metadata"]["annotations"] = {}
    pages = [
        (
            200,
            {
                "metadata": {"resourceVersion": "5", "continue": "more" * (at + 500 <= count)},
                "items": nodes[at : at + 500],
            },
        )
        for at in range(0, count + 1, 500)
    ]
    with scripted(*pages) as (url, _):
        net_conf = MIXED_NET_CONF | {"Network": "10.0.0.0/8"}
        daemon = node.flanneld("--kube-subnet-mgr", f"--kube-api-url={url}", net_conf=net_conf)
        daemon.until(lambda: "INFO ready" in daemon.log(), 180)
    assert list(map(len, node.peers())) == [count] * 3
