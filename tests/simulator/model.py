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

from tests.simulator import rules
from tests.simulator.rules import Violation, require, validate

E_FAIL = 0x80004005
NOT_FOUND = 0x80070490
RPC_UNAVAILABLE = 0x800706BA
OBJECT_EXISTS = 0x80071392
BAD_JSON = 0x803B001B
MISSING = {"Network": 0x803B0001, "Endpoint": 0x803B0002, "Namespace": NOT_FOUND}
POLICY_MISSING, POLICY_EXISTS, PORT_EXISTS = 0x803B0008, 0x803B0012, 0x803B0013
ATTACHED, BAD_ADDRESS = 0x803B0014, 0x803B002F

MANAGEMENT_IP = "192.0.2.10"
ROUTER_MAC = "00-15-5D-AA-BB-01"
EXPORT = re.compile(
    r"Hcn(Enumerate|Create|Open|Modify|Query|Delete|Close)(Network|Endpoint|Namespace)"
)


class Refusal(Exception):
    def __init__(self, code, text="Refusé par le simulateur"):
        self.code, self.text = code, text


class Outcome(NamedTuple):
    hresult: int = 0
    handle: int = 0
    text: str | None = None
    error: str | None = None


class Hns:
    def __init__(self):
        self.version = {"Major": 13, "Minor": 3}
        self.management_ip = MANAGEMENT_IP
        self.queries_until_up = 2  # A new network has no address or MAC at first.
        self.objects = {"Network": {}, "Endpoint": {}, "Namespace": {}}
        self.calls = []
        self.handles = {}
        self.unfreed_strings = 0
        self.violations = []
        self.lock = threading.RLock()
        self._hooks = []
        self._starting = {}
        self._numbers = itertools.count(0x100)

    # What tests set up and look at.

    def load(self, state):
        self.version = state["version"]
        for kind, objects in self.objects.items():
            objects.update({UUID(o["ID"]): copy.deepcopy(o) for o in state[f"{kind.lower()}s"]})

    def add(self, kind, document):
        with self.lock:
            object_id = UUID(f"abcdef01-2345-4678-9abc-{next(self._numbers):012x}")
            self.objects[kind][object_id] = {**document, "ID": str(object_id).upper()}
            return self.objects[kind][object_id]

    def add_network(self, name, kind, subnet="10.244.1.0/24"):
        route = {"NextHop": str(ip_network(subnet)[1]), "DestinationPrefix": "0.0.0.0/0"}
        ipams = [{"Type": "Static", "Subnets": [{"IpAddressPrefix": subnet, "Routes": [route]}]}]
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
        return [call for call in self.calls if re.match("Hcn(Create|Modify|Delete)", call)]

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

    def leaks(self):
        with self.lock:
            strings = [f"{self.unfreed_strings} strings"] if self.unfreed_strings else []
            return [*self.violations, *self.handles.values(), *strings]

    # What the DLL calls.

    def call(self, function, *args):
        with self.lock:
            self.calls.append(function)
            try:
                outcome = self._dispatch(function, args)
            except Violation as violation:
                self.violations.append(f"{function}: {violation}")
                outcome = _refused(function, BAD_JSON, str(violation))
            except Refusal as refusal:
                outcome = _refused(function, refusal.code, refusal.text)
            self.unfreed_strings += (outcome.text is not None) + (outcome.error is not None)
            return outcome

    def string_freed(self):
        with self.lock:
            self.unfreed_strings -= 1

    def _dispatch(self, function, args):
        if not function.startswith("HcnClose"):
            self._run_hooks(function)
        if function == "HNSCall":
            return Outcome(text=_dumps({"Success": True, "Output": self._v1(*args)}))
        verb, kind = EXPORT.match(function).groups()
        return getattr(self, f"_{verb.lower()}")(kind, *args) or Outcome()

    def _run_hooks(self, function):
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
        if kind == "Endpoint":
            self._complete_endpoint(document, self._held("Network", *parent))
        for subnet in _subnets(document):
            require(_gateway(subnet), "a subnet needs a default route")
            require(document["Type"] != "Overlay" or subnet.get("Policies"), "no VSID")
        object_id = UUID(self.add(kind, document)["ID"])
        if kind == "Network":
            self._starting[object_id] = self.queries_until_up
        return self._open(kind, object_id)

    def _open(self, kind, object_id):
        self._existing(kind, object_id)
        handle = 0x7F00_0000_0000 + next(self._numbers)  # Wider than 32 bits, like a real pointer.
        self.handles[handle] = (kind, object_id)
        return Outcome(handle=handle)

    def _query(self, kind, handle, query):
        _parse(query, rules.QUERY)
        found = self._held(kind, handle)
        if (object_id := UUID(found["ID"])) in self._starting:
            self._starting[object_id] -= 1
            if self._starting[object_id] < 0:
                del self._starting[object_id]
                self._bring_up(found)
        return Outcome(text=_dumps(found))

    def _modify(self, kind, handle, request):
        target, request = self._held(kind, handle), _parse(request, rules.MODIFY[kind])
        adding, settings = request["RequestType"] == "Add", request["Settings"]
        if kind == "Namespace":
            self._move(self._existing("Endpoint", UUID(settings["EndpointId"])), target, adding)
            return
        held = target.setdefault("Policies", [])
        for policy in map(_respelled, settings["Policies"]):
            if adding and _identity(policy) in map(_identity, held):
                raise Refusal(POLICY_EXISTS)
            if not adding and policy not in held:
                raise Refusal(POLICY_MISSING)
            held.append(policy) if adding else held.remove(policy)

    def _delete(self, kind, object_id):
        found = self._existing(kind, object_id)
        namespace = UUID(found.get("HostComputeNamespace", str(UUID(int=0))))
        require(namespace not in self.objects["Namespace"], "it is still in its namespace")
        del self.objects[kind][object_id]
        for endpoint in self._endpoints_on(found):
            del self.objects["Endpoint"][UUID(endpoint["ID"])]

    def _close(self, kind, handle):
        require(self.handles.pop(handle, (None,))[0] == kind, f"{handle} is no open {kind}")

    def _v1(self, method, path, body):
        require((method, body) == ("GET", ""), f"{method} {path} is not simulated")
        if path == "/globals/version":
            return self.version
        require(path == "/endpoints/", f"{path} is not simulated")
        return [
            {
                "ID": endpoint["ID"].lower(),
                "Name": endpoint.get("Name", ""),
                "VirtualNetwork": endpoint["HostComputeNetwork"].lower(),
                "IPAddress": endpoint["IpConfigurations"][0]["IpAddress"],
                **({"IsRemoteEndpoint": True} if endpoint.get("Flags", 0) & 1 else {}),
            }
            for endpoint in self.objects["Endpoint"].values()
        ]

    def _existing(self, kind, object_id):
        if object_id not in self.objects[kind]:
            raise Refusal(MISSING[kind], "Element not found.")
        return self.objects[kind][object_id]

    def _held(self, kind, handle):
        require(self.handles.get(handle, (None,))[0] == kind, f"{handle} is no open {kind}")
        return self._existing(*self.handles[handle])

    def _endpoints_on(self, network):
        endpoints = self.objects["Endpoint"].values()
        return [e for e in endpoints if UUID(e["HostComputeNetwork"]) == UUID(network["ID"])]

    def _bring_up(self, network):
        filled = {"ProviderAddress": {"ProviderAddress": self.management_ip}}
        if network["Type"] == "Overlay":
            filled["DrMacAddress"] = {"Address": ROUTER_MAC}
        policies = network.setdefault("Policies", [])
        policies += [{"Type": name, "Settings": settings} for name, settings in filled.items()]

    def _complete_endpoint(self, endpoint, network):
        require(UUID(endpoint["HostComputeNetwork"]) == UUID(network["ID"]), "the wrong network")
        endpoint["HostComputeNetwork"] = network["ID"]
        subnet, others = _subnets(network)[0], self._endpoints_on(network)
        prefix = ip_network(subnet["IpAddressPrefix"])
        used = {other["IpConfigurations"][0]["IpAddress"] for other in others}
        free = next(str(a) for a in itertools.islice(prefix, 100, None) if str(a) not in used)
        (config,) = endpoint.setdefault("IpConfigurations", [{"IpAddress": free}])
        if ip_address(config["IpAddress"]) not in prefix or config["IpAddress"] == _gateway(subnet):
            raise Refusal(BAD_ADDRESS)
        if config["IpAddress"] in used:
            raise Refusal(OBJECT_EXISTS)
        if any(_host_ports(endpoint) & _host_ports(other) for other in others):
            raise Refusal(PORT_EXISTS)
        config["PrefixLength"] = prefix.prefixlen
        endpoint.setdefault("Routes", copy.deepcopy(subnet["Routes"]))
        endpoint.setdefault("MacAddress", f"00-15-5D-00-00-{next(self._numbers) % 256:02X}")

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


def _subnets(network):
    return [subnet for ipam in network.get("Ipams", []) for subnet in ipam["Subnets"]]


def _gateway(subnet):
    defaults = (r for r in subnet.get("Routes", []) if r["DestinationPrefix"] == "0.0.0.0/0")
    return next((route.get("NextHop") for route in defaults), None)


def _host_ports(endpoint):
    mappings = (p["Settings"] for p in endpoint.get("Policies", []) if p["Type"] == "PortMapping")
    return {(m["Protocol"], m["ExternalPort"], m.get("VIP")) for m in mappings}


def _identity(policy):
    return policy["Type"], policy["Settings"].get("DestinationPrefix", policy["Settings"])


def _respelled(policy):
    """HNS writes MACs in upper case with dashes."""
    if mac := policy["Settings"].get("DistributedRouterMacAddress"):
        policy["Settings"]["DistributedRouterMacAddress"] = mac.upper().replace(":", "-")
    return policy
