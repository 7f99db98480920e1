"""A node's pods on either system, with the plugins in this process and their files in one place."""

import os
import re
import socket
from contextlib import nullcontext
from pathlib import Path

import cni
from hns.testing import documents
from tests.support import calls
from tests.support.hosts import source_seen
from vxlan.firewall.pod_nat import POD_TABLE


class Pods:
    sim = client = None

    def __init__(self, directory, delegate):
        self.directory, self.namespaces = directory, {}
        self.store, self.saved = directory / "networks/cbr0", directory / "saved"
        self.subnet_file = directory / "subnet.env"
        self.subnet_file.write_text(calls.SUBNET_ENV)
        self.config = {
            "cniVersion": "1.1.0",
            "name": "cbr0",
            "type": "flannel",
            "subnetFile": str(self.subnet_file),
            "dataDir": str(self.saved),
            "ipam": {"dataDir": str(self.store.parent)},
            "delegate": delegate,
        }

    def request(self, command, name, *, keeping=("live",)):
        config = self.config | (calls.keeping(*keeping) if command == "GC" else {})
        return calls.environment(command, name, self.netns(name)), calls.encode(config)

    def call(self, command, name, **options):
        env, stdin = self.request(command, name, **options)
        with self.entered():
            return calls.Answer(*cni.run("flannel", env, stdin, hns_client=self.client))

    def files(self):
        return {
            str(path.relative_to(self.directory)): path.read_bytes()
            for path in (*self.store.glob("*"), *self.saved.glob("*"))
            if not path.name.startswith(("lock", "netns", "last_reserved_ip"))
        }

    def everything(self):
        return self.files(), self.in_use(), self.objects()

    def assert_each_address_is_reserved_for_its_pod(self):
        held = {(name, address) for address, name in calls.reservations(self.store).items()}
        assert self.in_use() <= held


class LinuxPods(Pods):
    def __init__(self, directory, node):
        super().__init__(directory, {"hairpinMode": True, "isDefaultGateway": True, "ipMasq": True})
        self.node, self.entered = node, node.entered

    def netns(self, name):
        if name not in self.namespaces:
            self.namespaces[name] = self.node.pod(name)
        return f"/proc/{self.node.pid}/root/run/netns/{name}"

    def vanish(self, name):
        self.node.run(f"ip netns del {name}")
        self.namespaces[name] = None

    def in_use(self):
        found = set()
        for name, pod in self.namespaces.items():
            with pod.entered() if pod else nullcontext():
                table = Path("/proc/thread-self/net/fib_trie").read_text() if pod else ""
            found |= {(name, a) for a in re.findall(r"(10\.\S+)\s+/32 host LOCAL", table)}
        return found

    def objects(self):
        with self.entered():
            veths = {name for _, name in socket.if_nameindex() if name.startswith("veth")}
            return veths | POD_TABLE.chain_names()

    def is_connected(self, name):
        pod = self.namespaces[name]
        (pod.address,) = (address for owner, address in self.in_use() if owner == name)
        return source_seen(self.node, pod, kind=socket.SOCK_DGRAM) == "10.244.1.1"


class HnsPods(Pods):
    entered = nullcontext

    def __init__(self, directory, sim, client, *, docker=False):
        super().__init__(directory, {"type": "win-bridge" if docker else "win-overlay"})
        self.sim, self.client, self._is_dockers = sim, client, docker
        sim.add_network("cbr0", "L2Bridge" if docker else "Overlay")

    def netns(self, name):
        if name not in self.namespaces:
            self.sim.containers.add(name)
            self.namespaces[name] = "none" if self._is_dockers else self.sim.add_namespace()
            # A server on Linux takes a call only if its launcher can open CNI_NETNS.
            os.close(os.open(self.directory / self.namespaces[name], os.O_CREAT))
        return self.namespaces[name]

    def vanish(self, name):
        self.sim.containers.discard(name)
        spaces = self.sim.objects["Namespace"]
        for key in [key for key in spaces if str(key) == self.namespaces[name]]:
            del spaces[key]

    def in_use(self):
        return {
            (endpoint["Name"].removesuffix("_cbr0"), address)
            for endpoint in self.sim.all("Endpoint")
            for address in documents.addresses(endpoint)
        }

    def objects(self):
        assert self.sim.leaks() == []
        members = (each for n in self.sim.all("Namespace") for each in n.get("Resources", []))
        return {e["ID"] for e in self.sim.all("Endpoint")} | {m["Data"]["Id"] for m in members}

    def is_connected(self, name):
        (found,) = (each for each in self.sim.all("Endpoint") if each["Name"] == f"{name}_cbr0")
        namespace = found.get("HostComputeNamespace", "").lower()
        return namespace == self.namespaces[name] or found.get("_attached") == [name]


def on(system, request, directory):
    """`system` is linux, hns or docker."""
    fixture = request.getfixturevalue
    if system == "linux":
        return LinuxPods(directory, fixture("node"))
    return HnsPods(directory, fixture("sim"), fixture("client"), docker=system == "docker")
