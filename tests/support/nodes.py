"""A node's peers on each backend, read back without the product's help."""

import copy
from contextlib import nullcontext
from ipaddress import ip_address, ip_network

from cni.config import Field
from flannel.backends import underlay
from flannel.backends.linux import LinuxBackend
from flannel.backends.windows import WindowsBackend
from flannel.model import netconf
from flannel.model.options import Options
from hns.testing import documents, host
from tests.support.hosts import MIXED_NET_CONF, entries
from tests.support.windows_node import remote_subnets
from vxlan.peers import Peer
from vxlan.routes import OUR_PROTOCOL

SUBNET, LAN = ip_network("10.244.1.0/24"), ip_network("192.0.2.0/24")
DEVICE, STRAY = "flannel.4096", "10.244.99.0/24"
_BACKENDS = {
    "vxlan": MIXED_NET_CONF["Backend"],
    "direct": MIXED_NET_CONF["Backend"] | {"DirectRouting": True},
    "host-gw": {"Type": "host-gw"},
}


class _Node:
    sim = None

    def __init__(self, directory, backend, **options):
        self.directory, self.net_conf = directory, MIXED_NET_CONF | {"Backend": _BACKENDS[backend]}
        (self.config,) = netconf.parse(Field(self.net_conf), windows=self.sim is not None)
        paths = {"subnet_file": str(directory / "subnet.env"), "ipam_dir": str(directory)}
        self.options = Options(**paths, **options)


class LinuxNode(_Node):
    def __init__(self, directory, backend, machine, **options):
        super().__init__(directory, backend, **options)
        self.machine, self.entered, self.host = machine, machine.entered, underlay.this_host()

    def backend(self, on_link_back):
        return LinuxBackend(self.config, self.options)

    def reset(self):
        self._ip(f"link del {DEVICE}\nroute flush root 10.244.0.0/16")
        if self.options.ip_masq:
            self.machine.run("nft flush ruleset")

    def peers(self):
        return self._direct(), self.machine.peers() if self.config.backend == "vxlan" else entries()

    def _direct(self):
        listed = self.machine.ip("route show root 10.244.0.0/16 dev eth0")
        return {route["dst"]: route["gateway"] for route in listed}

    def held(self):
        """The peers that have a whole path."""
        if self.config.backend == "vxlan" and DEVICE not in self.machine.links():
            direct, (routes, macs, hosts) = self._direct(), entries()
        else:
            direct, (routes, macs, hosts) = self.peers()
        found = [_peer(*each) for each in direct.items()]
        by_subnet = {subnet: macs.get(hop) for subnet, (hop, _) in routes.items()}
        return found + [_peer(to, hosts[mac], mac) for to, mac in by_subnet.items() if mac in hosts]

    def holding(self, peers):
        """What `peers` should be."""
        near = [peer for peer in peers if peer.public_ip in LAN]
        direct = near if self.config.backend != "vxlan" or self.config.direct_routing else []
        tunnelled = [
            _spelled(p) for p in peers if p not in direct and self.config.backend == "vxlan"
        ]
        return {str(p.subnet): str(p.public_ip) for p in direct}, entries(*tunnelled)

    def mac(self):
        return self.machine.links()[DEVICE]["address"]

    def drift(self, choice):
        kinds = ["route flush root 10.244.0.0/16"]
        if self.config.backend != "vxlan" or self.config.direct_routing:
            strays = (STRAY, "10.244.2.0/24")
            kinds += [f"route replace {to} via 192.0.2.99 proto {OUR_PROTOCOL}" for to in strays]
        if self.config.backend == "vxlan":
            kinds += [
                f"link del {DEVICE}",
                f"link set {DEVICE} down",
                f"link set {DEVICE} address 02:00:00:00:00:77",
                f"addr flush dev {DEVICE}",
                f"neigh flush dev {DEVICE} nud permanent",
                f"neigh replace 10.244.2.0 lladdr 02:00:00:00:00:99 dev {DEVICE}",
                f"route replace {STRAY} via 10.244.99.0 dev {DEVICE} onlink",
            ]
        self._ip(kinds[choice % len(kinds)])

    def _ip(self, commands):
        self.machine.run("ip -force -batch -", input=commands.encode(), check=False)


class HnsNode(_Node):
    entered = nullcontext

    def __init__(self, directory, backend, sim, client, **options):
        self.sim, self._client = sim, client
        super().__init__(directory, backend, **options)
        self.host = underlay.Host(client.host.adapters, lambda _: client.host.default_ifindex())
        sim.host.routes.append(host.Route(2, host.METADATA, "192.0.2.1"))
        self._fresh = copy.deepcopy(sim.state())

    def backend(self, on_link_back):
        return WindowsBackend(self.config, self._client, self.options, on_link_back)

    def reset(self):
        self.sim.resume(copy.deepcopy(self._fresh))

    def peers(self):
        assert self.sim.leaks() == []
        keys = ("DestinationPrefix", "ProviderAddress", "DistributedRouterMacAddress")
        policies = [[each[key] for key in keys] for each in remote_subnets(self.sim)]
        routes = [r[1:3] for r in self.sim.host.routes if r.destination.startswith("10.244.")]
        return sorted([*routes, *((*rest, _as_linux_does(mac)) for *rest, mac in policies)])

    def held(self):
        return [_peer(*each) for each in self.peers()]

    def holding(self, peers):
        return sorted(
            _spelled(peer)[: 3 if self.config.backend == "vxlan" else 2] for peer in peers
        )

    def mac(self):
        (network,) = self.sim.all("Network")
        (found,) = documents.settings(network, "DrMacAddress")
        return _as_linux_does(found["Address"])

    def drift(self, choice):
        sim = self.sim
        if choice % 3 == 0:
            sim.restart()
        elif choice % 3 == 1:
            sim.host.routes = [r for r in sim.host.routes if not r.destination.startswith("10.")]
            for network in sim.objects["Network"].values():
                held = network.get("Policies", [])
                held[:] = [each for each in held if each["Type"] != "RemoteSubnetRoute"]
        elif self.config.backend != "vxlan":
            sim.host.routes = [
                host.Route(*route[:2], "192.0.2.99") if route[1].startswith("10.244.") else route
                for route in sim.host.routes
            ]
        else:
            for policy in (p for n in sim.objects["Network"].values() for p in n["Policies"]):
                if policy["Type"] == "RemoteSubnetRoute":
                    policy["Settings"]["ProviderAddress"] = "192.0.2.99"


def on(system, backend, request, directory, **options):
    fixture = request.getfixturevalue
    if system == "linux":
        return LinuxNode(directory, backend, fixture("node"), **options)
    return HnsNode(directory, backend, fixture("sim"), fixture("client"), **options)


def _peer(subnet, public_ip, mac=""):
    return Peer(ip_network(subnet), ip_address(public_ip), bytes.fromhex(mac.replace(":", "")))


def _spelled(peer):
    return str(peer.subnet), str(peer.public_ip), peer.mac.hex(":")


def _as_linux_does(mac):
    return mac.lower().replace("-", ":")
