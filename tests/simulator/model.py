"""The simulator of `hns.testing`, with the means to set it up and look inside."""

import copy
import time
from contextlib import contextmanager
from ipaddress import ip_network
from uuid import UUID

from hns.testing import documents, host, objects
from hns.testing.service import WRITE, Service

RPC_UNAVAILABLE = documents.RPC_UNAVAILABLE
MANAGEMENT_IP = host.ADDRESS
ROUTER_MAC = objects.ROUTER_MAC
NON_PERSISTENT = 8


class Hns(Service):
    """It adds no behaviour: every answer to a call comes from `Service`."""

    kills = 0  # Of all its callers. A call that was on its way then is not answered.

    def load(self, state):
        self.version = state["version"]
        self.containers = set(state["containers"])
        for kind, held in self.objects.items():
            listed = state.get(f"{kind.lower()}s", [])
            held.update({UUID(each["ID"]): copy.deepcopy(each) for each in listed})
        for network in self.objects["Network"].values():
            network["Policies"] = list(map(objects.respelled, network["Policies"]))

    def restart(self):
        """As the service might come back: with nothing, and a new MAC for the next overlay."""
        with self.lock:
            for kind in ("Network", "Endpoint", "LoadBalancer"):
                self.objects[kind].clear()
            self.router_mac = "00-15-5D-AA-BB-02"
            self.follow()

    def reboot(self, *, keeps_switch=False):
        """Persistent networks stay, with their endpoints, but may have no switch behind them."""
        with self.lock:
            for key, network in list(self.objects["Network"].items()):
                if network.get("Flags", 0) & NON_PERSISTENT:
                    self.delete("Network", key)
                elif not keeps_switch:
                    network["_lost_switch"] = True
                    if not self.behaviour.reboot_keeps_management_ip:
                        policies = network["Policies"]
                        policies[:] = [p for p in policies if p["Type"] != "ProviderAddress"]
            for endpoint in self.objects["Endpoint"].values():
                endpoint.pop("_attached", None)
            self.objects["Namespace"].clear()
            self.objects["LoadBalancer"].clear()
            self.router_mac = "00-15-5D-AA-BB-02"
            self.follow()
            self.host.forwarding.clear()
            self.host.routes = [r for r in self.host.routes if r.destination == "0.0.0.0/0"]
            if keeps_switch and self.host.switch_mtu:
                self.host.set_mtu(self.host.index_of(host.ADDRESS), self.host.switch_mtu)

    def add_kube_proxy(self, network, source_vip):
        """What kube-proxy makes: unnamed endpoints for its VIP and a remote pod, and a balancer."""
        self.add_endpoint("", network, source_vip)
        remote = self.add_endpoint("", network, "10.244.200.9", Flags=1)
        self.add("LoadBalancer", {"HostComputeEndpoints": [remote["ID"]], "SourceVIP": source_vip})

    def add_network(self, name, kind, *prefixes):
        pools = [
            {
                "IpAddressPrefix": str(prefix),
                "Routes": [documents.default_route(str(prefix[1]))],
            }
            for prefix in map(ip_network, prefixes or ["10.244.1.0/24"])
        ]
        ipams = [{"Type": "Static", "Subnets": pools}]
        network = self.add("Network", {"Name": name, "Type": kind, "Ipams": ipams})
        self._bring_up(network)
        return network

    def add_endpoint(self, name, network, address, **fields):
        configs = [{"IpAddress": address, "PrefixLength": 24}]
        base = {"Name": name, "HostComputeNetwork": network["ID"], "IpConfigurations": configs}
        return self.add("Endpoint", base | fields)

    def add_namespace(self):
        return self.add("Namespace", {"Type": "Host"})["ID"].lower()

    def all(self, kind):
        with self.lock:
            return copy.deepcopy(list(self.objects[kind].values()))

    def writes(self):
        return [call for call in self.calls if WRITE.match(call)] + self.host.writes

    @contextmanager
    def at_rest(self):
        """Hold calls off at a moment when nothing is open, so that a caller can be killed."""
        deadline = time.monotonic() + 5
        while True:
            with self.lock:
                if not self.leaks() or time.monotonic() > deadline:
                    yield
                    return
            time.sleep(0.01)

    def forget_caller(self):
        """As when its process dies."""
        self.handles.clear()
        self.unfreed_strings = 0

    def state(self):
        """What a forked copy must hand back, for `resume`."""
        names = "objects host handles unfreed_strings violations _starting _last_number"
        return {name: getattr(self, name) for name in names.split()}

    def resume(self, state):
        vars(self).update(state)

    def leaks(self):
        with self.lock:
            strings = [f"{self.unfreed_strings} strings"] if self.unfreed_strings else []
            return [*self.violations, *self.handles.values(), *strings]
