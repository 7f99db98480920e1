"""The simulated service: its objects, handles and faults."""

import copy
import itertools
import json
import re
import threading
import time
from contextlib import contextmanager
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from uuid import UUID

from tests.simulator import documents, rules, v1
from tests.simulator.documents import (
    ATTACHED,
    BAD_ADDRESS,
    BAD_JSON,
    E_FAIL,
    NO_CONTAINER,
    NOT_FOUND,
    OBJECT_EXISTS,
    POLICY_EXISTS,
    POLICY_MISSING,
    PORT_EXISTS,
    Refusal,
    addresses,
    gateways,
    subnets,
)
from tests.simulator.host import ADDRESS, MemoryHost
from tests.simulator.rules import Violation, require, validate

MISSING = {"Network": 0x803B0001, "Endpoint": 0x803B0002}
RPC_UNAVAILABLE = documents.RPC_UNAVAILABLE
MANAGEMENT_IP = ADDRESS
ROUTER_MAC = "00-15-5D-AA-BB-01"
KINDS = ("Network", "Endpoint", "Namespace", "LoadBalancer")
EXPORT = re.compile(f"Hcn(Enumerate|Create|Open|Modify|Query|Delete|Close)({'|'.join(KINDS)})")
WRITE = re.compile("Hc[ns](Create|Modify|Delete)|HNSCall (POST|DELETE)")


class Outcome(NamedTuple):
    hresult: int = 0
    handle: int = 0
    text: str | None = None
    error: str | None = None


class Hns:
    def __init__(self):
        self.version = {"Major": 13, "Minor": 3}
        self.host = MemoryHost()
        self.router_mac = ROUTER_MAC
        self.containers = set()
        self.shorten_batch = lambda policies: policies
        self.queries_until_up = 2  # A new network has no address or MAC at first.
        self.objects = {kind: {} for kind in KINDS}
        self.calls = []
        self.handles = {}
        self.unfreed_strings = 0
        self.violations = []
        self.lock = threading.RLock()
        self.on_request = self.on_reply = lambda name: None  # Either may raise a Refusal.
        self._hooks = []
        self._starting = {}
        self._last_number = 0xFF

    # What tests set up and look at.

    def load(self, state):
        self.version = state["version"]
        self.containers = set(state["containers"])
        for kind, objects in self.objects.items():
            listed = state.get(f"{kind.lower()}s", [])
            objects.update({UUID(each["ID"]): copy.deepcopy(each) for each in listed})
        for network in self.objects["Network"].values():
            network["Policies"] = list(map(_respelled, network["Policies"]))

    def restart(self):
        """As the service might come back: with nothing, and a new MAC for the next overlay."""
        with self.lock:
            for kind in ("Network", "Endpoint", "LoadBalancer"):
                self.objects[kind].clear()
            self.router_mac = "00-15-5D-AA-BB-02"
            self.follow()

    def follow(self):
        """Bring the host into line with the objects."""
        with self.lock:
            self.host.follow(self)

    def add(self, kind, document):
        with self.lock:
            object_id = UUID(f"abcdef01-2345-4678-9abc-{self._next_number():012x}")
            self.objects[kind][object_id] = {**document, "ID": str(object_id).upper()}
            return self.objects[kind][object_id]

    def add_network(self, name, kind, *prefixes):
        pools = [
            {
                "IpAddressPrefix": str(prefix),
                "Routes": [v1.default_route(str(prefix[1]))],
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

    def before(self, function, action, *, skip=0, times=1):
        """Run `action` before calls whose name matches, after letting `skip` of them by."""
        self._hooks.append([re.compile(function), action, skip, times])

    def fail(self, function, code=E_FAIL, **when):
        def refuse():
            raise Refusal(code)

        self.before(function, refuse, **when)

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

    # What the DLL calls.

    def call(self, function, *args):
        name = f"{function} {args[0]} {args[1]}" if function == "HNSCall" else function
        with self.lock:
            self.calls.append(name)
            outcome = Outcome()
            try:
                if "Close" not in function:
                    self._run_hooks(name)
                outcome = self._dispatch(function, args)
                if WRITE.match(name):
                    self.follow()
                self.on_reply(name)
            except Violation as violation:
                self.violations.append(f"{function}: {violation}")
                outcome = _refused(function, BAD_JSON, str(violation))
            except Refusal as refusal:
                self.handles.pop(outcome.handle, None)
                outcome = _refused(function, refusal.code, refusal.text)
            self.unfreed_strings += (outcome.text is not None) + (outcome.error is not None)
            return outcome

    def ip_helper(self, function, argument):
        """One of IP Helper's writes. Returns a Windows error code."""
        host = self.host
        with self.lock:
            host.writes.append(function)
            try:
                self._run_hooks(function)
            except Refusal as refusal:
                return refusal.code & 0xFFFF
            routes = {"Create": host.add_route, "Delete": host.delete_route}
            return routes.get(function[:6], host.set_forwarding)(argument)

    def string_freed(self):
        with self.lock:
            self.unfreed_strings -= 1

    def _dispatch(self, function, args):
        if function == "HNSCall":
            return Outcome(text=_dumps({"Success": True, "Output": v1.call(self, *args)}))
        if function.startswith("Hcs"):
            return self._compute(function, *args) or Outcome()
        verb, kind = EXPORT.match(function).groups()
        return getattr(self, f"_{verb.lower()}")(kind, *args) or Outcome()

    def _compute(self, function, target, request=None):
        if function == "HcsOpenComputeSystem":
            if target not in self.containers:
                raise Refusal(NO_CONTAINER)
            return self._handle("System", target)
        if function == "HcsCloseComputeSystem":
            return self._close("System", target)
        require(self.handles.get(target, (None,))[0] == "System", f"{target} is no open System")
        return v1.modify_container(self, self.handles[target][1], request)

    def _next_number(self):
        self._last_number += 1
        return self._last_number

    def _run_hooks(self, function):
        self.on_request(function)
        for hook in self._hooks:
            pattern, action, skip, times = hook
            if pattern.match(function) and skip:
                hook[2] -= 1
            elif pattern.match(function) and times:
                hook[3] -= 1
                action()

    def _enumerate(self, kind, query):
        wanted = json.loads(_parse(query, rules.QUERY).get("Filter", "{}"))
        validate(wanted, {"Name": str, "ID": rules.guid}, "Filter")
        matches = [
            found["ID"]
            for found in self.objects[kind].values()
            if all(found.get(key, "").lower() == value.lower() for key, value in wanted.items())
        ]
        return Outcome(text=_dumps(matches))

    def _create(self, kind, *args):
        *parent, object_id, settings = args
        require(object_id.int == 0, "HNS picks the ID")
        document = _parse(settings, rules.OBJECTS[kind])
        created = self.create(kind, document, *(self._held("Network", each) for each in parent))
        return self._open(kind, UUID(created["ID"]))

    def create(self, kind, document, network=None):
        if kind == "Endpoint":
            self._complete_endpoint(document, network)
        for endpoint_id in document.get("HostComputeEndpoints", []):
            self.existing("Endpoint", UUID(endpoint_id))
        for subnet in subnets(document):
            require(gateways(subnet), "a subnet needs a default route")
            require(document["Type"] != "Overlay" or subnet.get("Policies"), "no VSID")
        if kind == "Network" and documents.is_external(document):
            named = (
                each["NetworkAdapterName"]
                for each in documents.settings(document, "NetAdapterName")
            )
            document["_address"] = self.host.address_of(next(named, None))
        created = self.add(kind, document)
        if kind == "Network":
            self._starting[UUID(created["ID"])] = self.queries_until_up
        return created

    def _open(self, kind, object_id):
        self.existing(kind, object_id)
        return self._handle(kind, object_id)

    def _handle(self, kind, key):
        handle = 0x7F00_0000_0000 + self._next_number()  # Wider than 32 bits, like a real pointer.
        self.handles[handle] = (kind, key)
        return Outcome(handle=handle)

    def _query(self, kind, handle, query):
        _parse(query, rules.QUERY)
        found = self._held(kind, handle)
        if (object_id := UUID(found["ID"])) in self._starting:
            self._starting[object_id] -= 1
            if self._starting[object_id] < 0:
                del self._starting[object_id]
                self._bring_up(found)
                self.follow()
        return Outcome(text=_dumps({k: v for k, v in found.items() if not k.startswith("_")}))

    def _modify(self, kind, handle, request):
        target, request = self._held(kind, handle), _parse(request, rules.MODIFY[kind])
        adding, settings = request["RequestType"] == "Add", request["Settings"]
        if kind == "Namespace":
            self._move(self.existing("Endpoint", UUID(settings["EndpointId"])), target, adding)
            return
        held = target.setdefault("Policies", [])
        taken = set(map(_identity, held))
        for policy in map(_respelled, self.shorten_batch(settings["Policies"])):
            if adding and _identity(policy) in taken:
                raise Refusal(POLICY_EXISTS)
            if not adding and policy not in held:
                raise Refusal(POLICY_MISSING)
            held.append(policy) if adding else held.remove(policy)
            taken.add(_identity(policy))

    def delete(self, kind, object_id):
        found = self.existing(kind, object_id)
        namespace = UUID(found.get("HostComputeNamespace", str(UUID(int=0))))
        require(namespace not in self.objects["Namespace"], "it is still in its namespace")
        del self.objects[kind][object_id]
        for endpoint in self._endpoints_on(found):
            del self.objects["Endpoint"][UUID(endpoint["ID"])]

    _delete = delete

    def _close(self, kind, handle):
        require(self.handles.pop(handle, (None,))[0] == kind, f"{handle} is no open {kind}")

    def existing(self, kind, object_id):
        if object_id not in self.objects[kind]:
            raise Refusal(MISSING.get(kind, NOT_FOUND), "Element not found.")
        return self.objects[kind][object_id]

    def _held(self, kind, handle):
        require(self.handles.get(handle, (None,))[0] == kind, f"{handle} is no open {kind}")
        return self.existing(*self.handles[handle])

    def _endpoints_on(self, network):
        return [e for e in self.objects["Endpoint"].values() if documents.is_on(e, network)]

    def _bring_up(self, network):
        filled = {"ProviderAddress": {"ProviderAddress": network.get("_address", ADDRESS)}}
        if network["Type"] == "Overlay":
            filled["DrMacAddress"] = {"Address": self.router_mac}
        policies = network.setdefault("Policies", [])
        policies += [{"Type": name, "Settings": settings} for name, settings in filled.items()]

    def _complete_endpoint(self, endpoint, network):
        require(UUID(endpoint["HostComputeNetwork"]) == UUID(network["ID"]), "the wrong network")
        endpoint["HostComputeNetwork"] = network["ID"]
        subnet, others = subnets(network)[0], self._endpoints_on(network)
        used = {address for other in others for address in addresses(other)}
        pool = itertools.islice(ip_network(subnet["IpAddressPrefix"]), 100, None)
        if "IpConfigurations" not in endpoint:
            free = next(str(address) for address in pool if str(address) not in used)
            endpoint["IpConfigurations"] = [{"IpAddress": free}]
        for config in endpoint["IpConfigurations"]:
            if config["IpAddress"] in used:
                raise Refusal(OBJECT_EXISTS)
            if not endpoint.get("Flags", 0) & 1:  # A remote endpoint's address is another node's.
                config["PrefixLength"] = _prefix_length(config["IpAddress"], network)
        if any(_host_ports(endpoint) & _host_ports(other) for other in others):
            raise Refusal(PORT_EXISTS)
        endpoint.setdefault("Routes", copy.deepcopy(subnet["Routes"]))
        endpoint.setdefault("MacAddress", f"00-15-5D-00-00-{self._next_number() % 256:02X}")

    def _move(self, endpoint, namespace, adding):
        resource = {"Type": "Endpoint", "Data": {"Id": endpoint["ID"]}}
        resources = namespace.setdefault("Resources", [])
        if adding and "HostComputeNamespace" in endpoint:
            raise Refusal(ATTACHED)
        if adding:
            endpoint["HostComputeNamespace"] = namespace["ID"]
            resources.append(resource)
        elif resource in resources:
            del endpoint["HostComputeNamespace"]
            resources.remove(resource)
        else:
            raise Refusal(NOT_FOUND)


def _dumps(document):
    return json.dumps(document, ensure_ascii=False)


def _refused(function, code, text):
    record = _dumps({"Success": False, "Error": text, "ErrorCode": code})
    return Outcome(text=record) if function == "HNSCall" else Outcome(code - 2**32, error=record)


def _parse(text, shape):
    try:
        document = json.loads(text)
    except ValueError as error:
        raise Violation(f"bad JSON: {error}") from error
    validate(document, shape, "request")
    require("SchemaVersion" in document or "SchemaVersion" not in shape, "no SchemaVersion")
    return document


def _prefix_length(address, network):
    for subnet in subnets(network):
        prefix = ip_network(subnet["IpAddressPrefix"])
        if ip_address(address) in prefix and address not in gateways(subnet):
            return prefix.prefixlen
    raise Refusal(BAD_ADDRESS)


def _host_ports(endpoint):
    mappings = documents.settings(endpoint, "PortMapping")
    return {(m["Protocol"], m["ExternalPort"], m.get("VIP"), m.get("Flags")) for m in mappings}


def _identity(policy):
    return policy["Type"], policy["Settings"].get("DestinationPrefix", str(policy["Settings"]))


def _respelled(policy):
    """HNS writes MACs in upper case with dashes."""
    if mac := policy["Settings"].get("DistributedRouterMacAddress"):
        policy["Settings"]["DistributedRouterMacAddress"] = mac.upper().replace(":", "-")
    return policy
