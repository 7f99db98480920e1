"""Nine pods in three namespaces, their API objects, and the table of who reaches whom."""

import itertools
import json
import selectors
import socket
import time
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from typing import NamedTuple

from tests.support.tools import ROOT

NAMESPACES, NAMES = "xyz", "abc"
KEYS = [f"{namespace}/{name}" for namespace in NAMESPACES for name in NAMES]
PORTS = list(itertools.product(("TCP", "UDP"), (80, 81)))
POLICIES = "/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies"
_KINDS = {"TCP": socket.SOCK_STREAM, "UDP": socket.SOCK_DGRAM}
_MERGE = {"Content-Type": "application/merge-patch+json"}
_QUIET_SECONDS = 0.04


class Probe(NamedTuple):
    client: str
    server: str
    protocol: str
    port: int


def reader_kubeconfig(cluster, directory):
    """With the role in deploy/network-policy.yaml, and no other."""
    cluster.apply(ROOT / "deploy/network-policy.yaml")
    path = "/api/v1/namespaces/kube-system/serviceaccounts/pyflannel-network-policy/token"
    user = {"token": cluster.request("POST", path, {"spec": {}})["status"]["token"]}
    config = json.loads(cluster.kubeconfig.read_text())
    config["users"][0]["user"] = user
    (directory / "policy.conf").write_text(json.dumps(config))
    return directory / "policy.conf"


def named_ports(name):
    """`web` is 81 on the pods named c, and 80 on the others."""
    return [
        {"name": "web", "containerPort": 81 if name == "c" else 80},
        {"name": "dns", "containerPort": 81, "protocol": "UDP"},
    ]


class Lab(ExitStack):
    """Each pod answers on every one of PORTS, but only while `reached` runs."""

    def __init__(self, cluster):
        super().__init__()
        self.cluster, self.pods, self.addresses = cluster, {}, {}
        self._selector, self._listeners = self.enter_context(selectors.DefaultSelector()), {}
        self._made = {}
        known = {
            n["metadata"]["name"] for n in cluster.request("GET", "/api/v1/namespaces")["items"]
        }
        for name in set(NAMESPACES) - known:  # Without a controller, none can be deleted.
            cluster.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        for name in NAMESPACES:
            self.label(name, ns=name)
            self.callback(cluster.request, "DELETE", POLICIES.format(name))
            pods = f"/api/v1/namespaces/{name}/pods"
            self.callback(cluster.request, "DELETE", pods, {"gracePeriodSeconds": 0})

    def create(self, key, node, **spec):
        """Returns the CNI_ARGS that a runtime would pass."""
        namespace, name = key.split("/")
        container = {"name": "c", "image": "none", "ports": named_ports(name)}
        document = {
            "metadata": {"name": name, "labels": {"pod": name}},
            "spec": {"nodeName": node, "containers": [container], **spec},
        }
        made = self.cluster.request("POST", f"/api/v1/namespaces/{namespace}/pods", document)
        uid = made["metadata"]["uid"]
        return (
            f"IgnoreUnknown=1;K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name};K8S_POD_UID={uid}"
        )

    def delete(self, key):
        self.cluster.request("DELETE", _path(key), {"gracePeriodSeconds": 0})
        self.unlisten(key)

    def report(self, key, addresses, phase="Running"):
        """As kubelet does, some time after ADD."""
        status = {"phase": phase, "podIP": addresses[0], "podIPs": [{"ip": a} for a in addresses]}
        self.cluster.request("PATCH", f"{_path(key)}/status", {"status": status}, headers=_MERGE)

    def label(self, key, **labels):
        self.cluster.request("PATCH", _path(key), {"metadata": {"labels": labels}}, headers=_MERGE)

    def set_policies(self, policies):
        """Specs by namespace/name. Those that exist already are updated in place."""
        for key in self._made.keys() - policies.keys():
            namespace, name = key.split("/")
            self.cluster.request("DELETE", f"{POLICIES.format(namespace)}/{name}")
        for key, spec in policies.items():
            namespace, name = key.split("/")
            document, path = {"metadata": {"name": name}, "spec": spec}, POLICIES.format(namespace)
            where = ("PUT", f"{path}/{name}") if key in self._made else ("POST", path)
            self.cluster.request(*where, document, params={"fieldValidation": "Strict"})
        self._made = policies

    def listen(self, key, namespace, addresses):
        """`namespace` is a pod's or a host's."""
        self.pods[key], self.addresses[key], self._listeners[key] = namespace, addresses, []
        namespace.run("ip link set lo up")
        for address, (protocol, port) in itertools.product(addresses, PORTS):
            listener = self.enter_context(namespace.socket(_KINDS[protocol], _family(address)))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((address, port))
            if protocol == "TCP":
                listener.listen(128)
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ)
            self._listeners[key].append(listener)

    def unlisten(self, key):
        for listener in self._listeners.pop(key, ()):
            self._selector.unregister(listener)
            listener.close()

    def reached(self, probes, via=None):
        """The probes that were answered. All are sent at once, each as a new connection."""
        answered, via = set(), via or {key: held[0] for key, held in self.addresses.items()}
        with ExitStack() as stack:
            for client, own in itertools.groupby(sorted(probes), lambda probe: probe.client):
                with self.pods[client].entered():
                    for probe in own:
                        self._send(stack, probe, via[probe.server])
            while ready := self._selector.select(_QUIET_SECONDS):
                for key, _ in ready:
                    with suppress(OSError):
                        if key.data is None:
                            _answer(key.fileobj)
                        elif self._selector.unregister(key.fileobj).fileobj.recv(2) == b"ok":
                            answered.add(key.data)
        return answered

    def assert_table(self, is_allowed, via=None, keys=KEYS, seconds=20):
        """Waits for the table to be right, since a change takes a moment to reach the nodes."""
        probes = {Probe(*pair, *port) for pair in itertools.product(keys, keys) for port in PORTS}
        expected = {each for each in probes if each.client == each.server or is_allowed(each)}
        deadline = time.monotonic() + seconds
        while (found := self.reached(probes, via)) != expected and time.monotonic() < deadline:
            pass
        assert {"open": sorted(found - expected), "closed": sorted(expected - found)} == {
            "open": [],
            "closed": [],
        }

    def _send(self, stack, probe, address):
        caller = stack.enter_context(socket.socket(_family(address), _KINDS[probe.protocol]))
        caller.setblocking(False)
        caller.connect_ex((address, probe.port))
        if probe.protocol == "UDP":
            with suppress(OSError):
                caller.send(b"hi")
        self._selector.register(caller, selectors.EVENT_READ, probe)
        stack.callback(self._forget, caller)

    def _forget(self, caller):
        with suppress(KeyError):
            self._selector.unregister(caller)


def _answer(listener):
    if listener.type == socket.SOCK_DGRAM:
        listener.sendto(b"ok", listener.recvfrom(2)[1])
    else:
        with listener.accept()[0] as connection:
            connection.send(b"ok")


def _family(address):
    return socket.AF_INET if ip_address(address).version == 4 else socket.AF_INET6


def _path(key):
    return "/api/v1/namespaces/" + key.replace("/", "/pods/")
