"""The simulator's host as a Linux namespace, so that packets move.

Everything here follows from the simulator's objects, and so from what came through the DLLs. Wine's
own IP Helper reads the namespace. HNS's real datapath is a virtual switch, and works otherwise.
"""

import copy
import itertools
from ipaddress import ip_network

from hns.testing import host as windows
from hns.testing.documents import (
    NO_ADAPTER,
    Refusal,
    addresses,
    gateways,
    is_external,
    is_on,
    settings,
    subnets,
)
from tests.simulator import acls
from tests.support.hosts import LAN_ADDRESS

# Wine remembers links by name, so no name may be used twice.
_numbers = itertools.count(1)


class KernelHost:
    """`tamper` may change what is realised, as a fault on the way to HNS would."""

    def __init__(self, host):
        self._host, self.nic_name = host, "eth0"
        self.writes = []
        self.is_slow = False
        self.tamper = lambda network: None
        self._uplink, self._is_down = "eth0", False
        self._links, self._applied = {}, {}
        # In this namespace alone: the daemon must turn forwarding on, and a switch does no NAT.
        self._shell("echo 0 >/proc/sys/net/ipv4/ip_forward")
        self._shell("f=/proc/sys/net/bridge/bridge-nf-call-iptables; ! [ -e $f ] || echo 0 >$f")

    def close(self):
        self._apply({})
        self._set_switch(wanted=False)
        self.end_outage()
        self._shell(f"nft flush ruleset; ip route flush proto boot; {self._default_route()}")

    def next_hops(self):
        routes = self._host.ip(f"route show proto boot dev {self._uplink}")
        return {_prefix(route["dst"]): route.get("gateway", "0.0.0.0") for route in routes}

    # What HNS does.

    def is_virtual(self, name):
        return name.startswith("vEthernet")

    def address_of(self, name):
        if name not in (None, self.nic_name):
            raise Refusal(NO_ADAPTER)
        return self._host.address

    def follow(self, networks, all_endpoints):
        networks = [copy.deepcopy(network) for network in networks if is_external(network)]
        if networks:
            self._set_switch(wanted=True)
        steps = {}
        for network in networks if not self._is_down else ():
            self.tamper(network)
            endpoints = [each for each in all_endpoints if is_on(each, network)]
            steps.update(self._network(network, endpoints))
        self._apply(steps)
        if not networks:
            self._set_switch(wanted=False)

    def end_outage(self):
        if self._is_down:
            self._is_down = False
            self._shell(f"ip addr add {self._host.address}/24 dev {self._uplink}")
            self._shell(self._default_route())

    def _set_switch(self, *, wanted):
        if wanted == (self._uplink != "eth0"):
            return
        self._silence_connections()
        self._shell(f"ip addr flush dev {self._uplink}")
        if wanted:
            self._uplink, mac = f"sw{next(_numbers)}", self._host.links()["eth0"]["address"]
            self._shell(f"ip link add {self._uplink} address {mac} up type bridge")
            self._shell(f"ip link set eth0 master {self._uplink}")
        else:
            self._shell(f"ip link del {self._uplink}")
            self._uplink = "eth0"
        self._is_down = True
        if not self.is_slow:
            self.end_outage()

    def _silence_connections(self):
        """The worst way for a connection to die: neither end is told."""
        listing = self._host.text(f"ss -Htn state established dst {LAN_ADDRESS}")
        chain = "{ type filter hook input priority 0; }"
        self._shell(f"nft 'add table ip dead; add chain ip dead input {chain}'")
        for line in listing.splitlines():
            port = line.split()[2].rpartition(":")[2]
            self._shell(f"nft add rule ip dead input tcp dport {port} drop")

    def _network(self, network, endpoints):
        """Yields the commands that make each part, with the one that removes it."""
        subnet, switch = subnets(network)[0], self._link(network, "br")
        length = ip_network(subnet["IpAddressPrefix"]).prefixlen
        yield f"ip link add {switch} up type bridge", f"ip link del {switch}"
        if (
            network["Type"] == "Overlay"
            and settings(network, "DrMacAddress")
            and settings(subnet, "VSID")
        ):
            yield f"ip addr add {gateways(subnet)[0]}/{length} dev {switch}", ""
            yield from self._overlay(network, subnet, switch)
        for endpoint in endpoints:
            address = f"{addresses(endpoint)[0]}/{length}"
            yield from self._endpoint(endpoint, address, switch)

    def _overlay(self, network, subnet, switch):
        vtep, vni = self._link(network, "vx"), settings(subnet, "VSID")[0]["IsolationId"]
        mac = _mac(settings(network, "DrMacAddress")[0]["Address"])
        local = settings(network, "ProviderAddress")[0]["ProviderAddress"]
        tunnel = f"type vxlan id {vni} dstport 4789 local {local} dev {self._uplink} nolearning"
        forward = "; ".join(_forward(link) for link in (vtep, switch, self._uplink))
        made = f"ip link add {vtep} address {mac} up {tunnel}; {forward}"
        yield made, f"ip link del {vtep}"
        for route in settings(network, "RemoteSubnetRoute"):
            prefix, peer = route["DestinationPrefix"], _mac(route["DistributedRouterMacAddress"])
            hop, outer = (
                prefix.split("/")[0],
                f"{route['ProviderAddress']} vni {route['IsolationId']}",
            )
            entries = [
                f"ip neigh {{}} {hop} lladdr {peer} dev {vtep}",
                f"bridge fdb {{}} {peer} dev {vtep} dst {outer}",
                f"ip route {{}} {prefix} via {hop} dev {vtep} onlink",
            ]
            script = "; ".join(entries)
            yield f"{script}  # after: {made}".replace("{}", "replace"), script.replace("{}", "del")

    def _endpoint(self, endpoint, address, switch):
        outer, inner = self._link(endpoint, "p"), self._link(endpoint, "ep")
        mac = _mac(endpoint.get("MacAddress", "02-00-00-00-00-02"))
        pair = f"ip link add {outer} master {switch} up type veth peer"
        if "host" in endpoint.get("_attached", []):
            made = f"{pair} {inner} address {mac}; ip addr add {address} dev {inner}"
            yield f"{made}; ip link set {inner} up", f"ip link del {outer}"
        pod = endpoint.get("HostComputeNamespace", "").lower()
        if pod and (self._host.directory / "run/netns" / pod).exists():
            commands = [f"addr add {address} dev eth0", "link set eth0 mtu 1450 up"]
            commands += [f"route add default via {hop}" for hop in gateways(endpoint)]
            inside = "; ".join(f"ip -n {pod} {command}" for command in commands)
            yield f"ip netns exec {pod} nft '{acls.ruleset(endpoint)}'", ""
            yield f"{pair} eth0 address {mac} netns {pod}; {inside}", f"ip link del {outer}"
            for nat in settings(endpoint, "OutBoundNAT"):
                if "Destinations" not in nat:
                    spared = "".join(f" ip daddr != {each}" for each in nat.get("Exceptions", []))
                    rule = f"ip saddr {address.split('/')[0]}{spared} masquerade"
                    chain = f"chain out {{ type nat hook postrouting priority 100; {rule}; }}; "
                    yield f"nft 'table ip {outer} {{ {chain}}}'", f"nft delete table ip {outer}"

    def _apply(self, steps):
        for made in [made for made in reversed(self._applied) if made not in steps]:
            self._host.run(["sh", "-c", self._applied.pop(made)], check=False)
        for made in [made for made in steps if made not in self._applied]:
            self._shell(made)
            self._applied[made] = steps[made]

    def _link(self, holder, role):
        return self._links.setdefault((holder["ID"], role), f"{role}{next(_numbers)}")

    def _default_route(self):
        return f"ip route replace default via {LAN_ADDRESS}"

    def _shell(self, script):
        self._host.run(["sh", "-ec", script])

    # What IP Helper does, beyond Wine's own.

    def names(self):
        links = self._host.links().items()
        return {link["ifindex"]: self._friendly_name(name) for name, link in links}

    def add_route(self, route):
        return self._route("add", route, {b"File exists": windows.EXISTS})

    def delete_route(self, route):
        return self._route("del", route, {b"No such process": windows.NOT_FOUND})

    def forwards(self, ifindex):
        setting = f"/proc/sys/net/ipv4/conf/{self._name(ifindex)}/forwarding"
        return self._host.text(f"cat {setting}").strip() == "1"

    def set_forwarding(self, ifindex):
        self._shell(_forward(self._name(ifindex)))
        return 0

    def set_mtu(self, ifindex, mtu):
        done = self._host.run(f"ip link set {self._name(ifindex)} mtu {mtu}", check=False)
        return windows.INVALID_PARAMETER if done.returncode else 0

    def _route(self, verb, route, errors):
        if (name := self._name(route.ifindex)) is None:
            return windows.FILE_NOT_FOUND
        via = "" if route.next_hop == "0.0.0.0" else f"via {route.next_hop}"
        command = f"ip route {verb} {route.destination} {via} dev {name} metric {route.metric}"
        done = self._host.run(command, check=False)
        codes = (code for text, code in errors.items() if text in done.stderr)
        return next(codes, windows.INVALID_PARAMETER) if done.returncode else 0

    def _name(self, ifindex):
        links = self._host.links().items()
        return next((name for name, link in links if link["ifindex"] == ifindex), None)

    def _friendly_name(self, link):
        if link == "eth0":
            return self.nic_name
        return f"vEthernet ({self.nic_name})" if link == self._uplink else link


def _mac(text):
    return text.replace("-", ":")


def _forward(link):
    return f"echo 1 >/proc/sys/net/ipv4/conf/{link}/forwarding"


def _prefix(shown):
    return "0.0.0.0/0" if shown == "default" else str(ip_network(shown))
