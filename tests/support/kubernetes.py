"""A real kube-apiserver on a real etcd, with flannel's RBAC and no more."""

import base64
import json
import ssl
from contextlib import suppress

import httpx2
import yaml

from tests.support.hosts import LAN_ADDRESS, Daemon, end, run
from tests.support.tools import program

PREFIX = "flannel.alpha.coreos.com/"
URL = f"https://{LAN_ADDRESS}:6443"
RBAC = "/apis/rbac.authorization.k8s.io/v1"
ACCOUNTS = "/api/v1/namespaces/kube-system/serviceaccounts"


class Cluster:
    def __init__(self, directory, cleanup):
        self._directory, self._cleanup = directory, cleanup
        self._make_certificates()
        (directory / "tokens.csv").write_text("admin,admin,admin,system:masters\n")
        etcd = [program("etcd"), f"--data-dir={directory}/etcd"]
        self.etcd = Daemon(etcd, {})
        cleanup.callback(end, self.etcd.process)
        self._http = httpx2.Client(
            base_url=URL,
            verify=ssl.create_default_context(cafile=directory / "api.crt"),
            headers={"Authorization": "Bearer admin"},
            trust_env=False,
            timeout=30,
        )
        cleanup.enter_context(self._http)
        self.start()
        self._grant_flannel_its_role()
        self.kubeconfig = directory / "kubeconfig"
        self.kubeconfig.write_text(json.dumps(self._kubeconfig()))
        self.admin_kubeconfig = directory / "admin"
        admin = {"users": [{"name": "flannel", "user": {"token": "admin"}}]}
        self.admin_kubeconfig.write_text(json.dumps(self._kubeconfig() | admin))

    def start(self):
        files = self._directory
        self.server = Daemon(
            [
                program("kube-apiserver"),
                "--etcd-servers=http://127.0.0.1:2379",
                f"--bind-address={LAN_ADDRESS}",
                f"--advertise-address={LAN_ADDRESS}",
                f"--cert-dir={files}",
                f"--tls-cert-file={files}/api.crt",
                f"--tls-private-key-file={files}/api.key",
                f"--client-ca-file={files}/flannel.crt",
                f"--token-auth-file={files}/tokens.csv",
                "--authorization-mode=RBAC",
                "--allow-privileged",
                "--service-account-issuer=test",
                f"--service-account-key-file={files}/api.key",
                f"--service-account-signing-key-file={files}/api.key",
                "--service-cluster-ip-range=10.96.0.0/16",
                "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            ],
            {},
        )
        self._cleanup.callback(end, self.server.process)
        self.server.until(self._is_ready, 90)

    def kill(self):
        end(self.server.process)

    def request(self, method, path, document=None, **options):
        response = self._http.request(method, path, json=document, **options)
        assert response.is_success, response.text
        return response.json()

    def fetch(self, path):
        """The body, unparsed and uncompressed."""
        return (
            self._http.get(path, headers={"Accept-Encoding": "identity"}).raise_for_status().content
        )

    def add_node(self, name, subnet=None, annotations=None, cidrs=None):
        spec = {"podCIDR": subnet, "podCIDRs": cidrs}
        node = {"metadata": {"name": name, "annotations": annotations or {}}, "spec": spec}
        self.request("POST", "/api/v1/nodes", node)

    def add_peer(self, name, subnet, public_ip, mac, vni=4096):
        self.add_node(name, subnet, annotations(public_ip, mac, vni))

    def node(self, name):
        return self.request("GET", f"/api/v1/nodes/{name}")

    def published(self, name):
        return self.node(name)["metadata"].get("annotations", {})

    def patch_node(self, name, patch):
        headers = {"Content-Type": "application/merge-patch+json"}
        self.request("PATCH", f"/api/v1/nodes/{name}", patch, headers=headers)

    def annotate(self, name, key, value):
        self.patch_node(name, {"metadata": {"annotations": {PREFIX + key: value}}})

    def delete_node(self, name):
        self.request("DELETE", f"/api/v1/nodes/{name}")

    def token(self, namespace="kube-system"):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/flannel/token"
        return self.request("POST", path, {"spec": {}})["status"]["token"]

    def kubelet_certificate(self, node):
        """With its key. It may patch Nodes, which a real cluster's Node authorizer allows."""
        made = run(
            f"{program('openssl')} req -x509 -newkey rsa:2048 -nodes -days 2 -CA flannel.crt "
            f"-CAkey flannel.key -subj /O=system:nodes/CN=system:node:{node} -keyout -",
            cwd=self._directory,
        )
        named = {"metadata": {"name": f"kubelet-{node}"}}
        rule = {
            "apiGroups": [""],
            "resources": ["nodes", "nodes/status"],
            "verbs": ["get", "patch"],
        }
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": f"kubelet-{node}"},
            "subjects": [{"kind": "User", "name": f"system:node:{node}"}],
        }
        self.request("POST", f"{RBAC}/clusterroles", named | {"rules": [rule]})
        self.request("POST", f"{RBAC}/clusterrolebindings", named | binding)
        return made.stdout.decode()

    def apply(self, manifest):
        """As `kubectl apply --server-side`, which refuses unknown fields. Returns it by name."""
        documents = list(yaml.safe_load_all(manifest.read_text()))
        for each in documents:
            version, metadata = each["apiVersion"], each["metadata"]
            path = f"/{'apis' if '/' in version else 'api'}/{version}"
            path += f"/namespaces/{metadata['namespace']}" if "namespace" in metadata else ""
            path += f"/{each['kind'].lower()}s/{metadata['name']}"
            headers = {"Content-Type": "application/apply-patch+yaml"}
            query = {"fieldManager": "test", "fieldValidation": "Strict"}
            self.request("PATCH", path, each, params=query, headers=headers)
        return {each["metadata"]["name"]: each for each in documents}

    def mount_service_account(self, directory, namespace="kube-system"):
        directory.mkdir(parents=True)
        (directory / "token").write_text(self.token(namespace))
        (directory / "namespace").write_text(namespace)
        (directory / "ca.crt").write_bytes((self._directory / "api.crt").read_bytes())

    def _is_ready(self):
        with suppress(httpx2.TransportError):
            paths = ("/readyz", "/api/v1/namespaces/kube-system")
            return all(self._http.get(path).is_success for path in paths)

    def _make_certificates(self):
        for name in ("api", "flannel"):
            run(
                f"{program('openssl')} req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN={name} "
                f"-addext subjectAltName=IP:{LAN_ADDRESS} -keyout {name}.key -out {name}.crt",
                cwd=self._directory,
            )

    def _grant_flannel_its_role(self):
        grants = {"pods": ["get"], "nodes": ["get", "list", "watch"], "nodes/status": ["patch"]}
        rules = [{"apiGroups": [""], "resources": [r], "verbs": v} for r, v in grants.items()]
        named = {"metadata": {"name": "flannel"}}
        subjects = [
            {"kind": "User", "name": "flannel"},
            {"kind": "ServiceAccount", "name": "flannel", "namespace": "kube-system"},
        ]
        binding = {"roleRef": {"kind": "ClusterRole", "name": "flannel"}, "subjects": subjects}
        self.request("POST", ACCOUNTS, named)
        self.request("POST", f"{RBAC}/clusterroles", named | {"rules": rules})
        self.request("POST", f"{RBAC}/clusterrolebindings", named | binding)

    def _kubeconfig(self):
        """With everything inline, as kubeadm writes it."""

        def inline(name):
            return base64.b64encode((self._directory / name).read_bytes()).decode()

        cluster = {"server": URL, "certificate-authority-data": inline("api.crt")}
        user = {
            "client-certificate-data": inline("flannel.crt"),
            "client-key-data": inline("flannel.key"),
        }
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "flannel"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "flannel", "user": user}],
        }


def annotations(public_ip, mac, vni=4096):
    return {
        f"{PREFIX}backend-data": f'{{"VNI":{vni},"VtepMAC":"{mac}"}}',
        f"{PREFIX}backend-type": "vxlan",
        f"{PREFIX}kube-subnet-manager": "true",
        f"{PREFIX}public-ip": public_ip,
    }
