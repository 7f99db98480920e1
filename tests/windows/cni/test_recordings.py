"""Replays what upstream's plugins were recorded doing, and compares what is left in HNS."""

import json
import re

import pytest

from hns.testing import documents
from tests.support.calls import v2
from tests.support.tools import corpus_files

RECORD = "C:/var/lib/cni/flannel/pod1"
CLUSTER_AND_SERVICES = ["10.244.0.0/16", "10.96.0.0/12"]
TCP = v2("PortMapping", InternalPort=80, ExternalPort=8080, Protocol=6, VIP="")
UDP = v2("PortMapping", InternalPort=53, ExternalPort=5353, Protocol=17, VIP="192.0.2.10")
SCTP = v2("PortMapping", InternalPort=9000, ExternalPort=9000, Protocol=132, VIP="")
TRANSLATED = {
    "without": [{"Type": "OutBoundNAT"}, {"Type": "ROUTE"}],
    "with": [
        v2("OutBoundNAT", Exceptions=CLUSTER_AND_SERVICES),
        v2("SDNRoute", DestinationPrefix="10.96.0.0/12", NeedEncap=True),
    ],
}
REAL_DSR_ADDRESS = {
    "without": [v2("OutBoundNAT", Destinations=["<nil>"])],
    "with": [v2("OutBoundNAT", Destinations=["10.244.1.100"])],
}
RUNTIME_DNS_OPTIONS = {"dns_options": ["ndots:2"]}
V1_MAPPINGS = [
    {"Type": "NAT", "InternalPort": inner, "ExternalPort": outer, "Protocol": protocol}
    for inner, outer, protocol in [(80, 8080, "tcp"), (53, 5353, "udp"), (9000, 9000, "sctp")]
]


def v1_nat(*exceptions):
    return {"Type": "OutBoundNAT", "ExceptionList": list(exceptions)}


# Each is a row of "Differences from upstream" in docs/plugins.md.
DIFFERENCES = {
    "bridge-v2-add-v1-policies": TRANSLATED,
    "overlay-v2-add-v1-policies": TRANSLATED,
    "bridge-v2-add-ipmasq-unlisted": {
        "without": [
            v2("OutBoundNAT", Exceptions=CLUSTER_AND_SERVICES),
            v2("OutBoundNAT", Exceptions=["10.245.0.0/16"]),
        ],
        "with": [v2("OutBoundNAT", Exceptions=[*CLUSTER_AND_SERVICES, "10.245.0.0/16"])],
    },
    "bridge-v2-add-runtimeconfig": {"with": [SCTP], **RUNTIME_DNS_OPTIONS},
    "flannel-bridge-v2-add": {"with": [SCTP], **RUNTIME_DNS_OPTIONS},
    "overlay-v2-add-runtimeconfig": {"with": [TCP, UDP, SCTP], **RUNTIME_DNS_OPTIONS},
    "flannel-overlay-v2-add": {
        "without": [v2("OutBoundNAT", Exceptions=["10.244.1.0/24"])],
        "with": [TCP, UDP, SCTP],
        **RUNTIME_DNS_OPTIONS,
    },
    # Upstream also asks for a default route of ::/0 with no next hop; we leave that to HNS.
    "bridge-v2-add-no-ipam": {**REAL_DSR_ADDRESS, "gateway": "10.244.1.1"},
    "overlay-v2-add-no-ipam": REAL_DSR_ADDRESS,
    # We get first time what upstream gets on a retry, or from a more tolerant HNS.
    "bridge-v2-add-gateway-clash": {"as_in": "bridge-v2-add-gateway-clash-retry"},
    "bridge-v2-add-repeat": {"as_in": "bridge-v2-add-repeat-tolerated"},
    "overlay-v2-add-repeat": {"as_in": "overlay-v2-add-repeat-tolerated"},
    "overlay-v2-add-pa-different": {
        "without": [v2("ProviderAddress", ProviderAddress="192.0.2.99")]
    },
    "overlay-v1-add-pa-different": {"without": [{"Type": "PA", "PA": "192.0.2.99"}]},
    "bridge-v1-add-gateway-clash": {"as_in": "bridge-v1-add-gateway-clash-retry"},
    "bridge-v1-add-ipmasq-unlisted": {
        "without": [v1_nat(*CLUSTER_AND_SERVICES), v1_nat("10.245.0.0/16")],
        "with": [v1_nat(*CLUSTER_AND_SERVICES, "10.245.0.0/16")],
    },
    "bridge-v1-add-runtimeconfig": {"with": V1_MAPPINGS[2:]},
    "flannel-bridge-v1-add": {"with": V1_MAPPINGS[2:]},
    "overlay-v1-add-runtimeconfig": {"with": V1_MAPPINGS},
    "flannel-overlay-v1-add": {"without": [v1_nat("10.244.1.0/24")], "with": V1_MAPPINGS},
    "bridge-v1-add-no-ipam": {
        "without": [{"Type": "OutBoundNAT", "Destinations": ["<nil>"]}],
        "with": REAL_DSR_ADDRESS["with"],
    },
    # Upstream frees the address and leaves the endpoint that has it.
    "bridge-v1-del-empty-netns": {"as_in": "bridge-v1-del"},
    "overlay-v1-del-empty-netns": {"as_in": "overlay-v1-del"},
    # Upstream loses the sandbox's record with the workload, and then leaks the sandbox.
    "flannel-del-workload-first": {"keeps": "C:/var/lib/cni/flannel/pod1"},
    "flannel-del-sandbox-after-workload": {"leaves_nothing": True},
    "flannel-add-defaults-ipmasq-false": {
        "without": [v1_nat("10.244.0.0/16")],
        "address": "10.244.1.3",
    },
    "flannel-add-user-ipam": {"address": "10.244.1.10"},
    # Upstream deletes another network's endpoint that has the same name.
    **{
        f"{kind}-{api}-add-stale-endpoint": {"keeps_endpoints": True}
        for kind in ("bridge", "overlay")
        for api in ("v1", "v2")
    },
    "bridge-v2-check": {"exit_code": 1},
    "overlay-v2-status-no-ipam": {"exit_code": 0},
}
# Upstream says 999 to all of these.
CODES = {
    "create-fails": 5,
    "no-namespace": 4,
    "no-network": 11,
    "wrong-type": 7,
    "bad-macprefix": 7,
    "check": 100,
    "no-container": 4,
    "no-subnet-env": 11,
    "ipv6-only": 2,
}
# Upstream refuses these, and we attach the pod.
ACCEPTED = ("guid-netns", "overlay-v1-add-no-ipam")


def policies_of(endpoint):
    return endpoint.setdefault("_v1Policies" if "_v1Policies" in endpoint else "Policies", [])


def comparable(endpoint):
    """Without what HNS itself chooses, and with policies in a fixed order and case."""
    kept = {key: value for key, value in endpoint.items() if key not in ("ID", "_v1Policies")}
    if kept["MacAddress"].startswith("00-15-5D"):
        del kept["MacAddress"]
    policies = [*endpoint.get("Policies", []), *endpoint.get("_v1Policies", [])]
    spelt = (json.dumps(policy, sort_keys=True).replace('"UDP"', '"udp"') for policy in policies)
    return kept | {"Policies": sorted(spelt), "_attached": endpoint.get("_attached", [])}


def apply(difference, recording):
    if address := difference.get("address"):  # Upstream offers the gateway's, .2.
        text = re.sub(
            r'(?<!NextHop": )(?<!gateway": )(["/])10\.244\.1\.2\b',
            rf"\g<1>{address}",
            json.dumps(recording),
        )
        recording.update(json.loads(text))
        del recording["files_after"][RECORD]  # It has ipMasq or the top-level ipam, as ours should.
    dns = (recording["stdout"] or {}).get("dns", {})
    for endpoint in recording["hns_after"]["endpoints"]:
        for policy in difference.get("without", []):
            policies_of(endpoint).remove(policy)
        policies_of(endpoint).extend(difference.get("with", []))
        if options := difference.get("dns_options"):
            endpoint["Dns"]["Options"] = dns["options"] = options
        if gateway := difference.get("gateway"):
            endpoint["Routes"] = [{"NextHop": gateway, "DestinationPrefix": "0.0.0.0/0"}]
        written = recording["stdin"].get("delegate", recording["stdin"]).get("dns", {})
        if "domain" in written and not recording["hns_before"]["endpoints"]:  # v1 has one too.
            endpoint["Dns"]["Domain"] = dns["domain"] = written["domain"]
    for key in [key for key in dns if dns[key] == [""]]:  # Upstream splits an empty text.
        del dns[key]
    if difference.get("keeps_endpoints"):
        recording["hns_after"]["endpoints"][:0] = recording["hns_before"]["endpoints"]
    if kept := difference.get("keeps"):
        recording["files_after"][kept] = recording["files_before"][kept]
    if difference.get("leaves_nothing"):
        recording["hns_after"]["endpoints"].clear()
        del recording["files_after"]["C:/var/lib/cni/networks/cbr0/10.244.1.2"]
    if "exit_code" in difference:
        recording.update(exit_code=difference["exit_code"], stdout="")


def without_macs_from_hns(result):
    if result and not result.get("dns"):
        result.pop("dns", None)
    for interface in (result or {}).get("interfaces", []):
        if interface["mac"].startswith("00-15-5D"):
            del interface["mac"]
    return result or None


def without_cursor(files):
    return {path: content for path, content in files.items() if "last_reserved_ip" not in path}


def restore(windows, recording):
    windows.forget_state()
    for name, content in recording["files_before"].items():
        windows.write(name, content)


def is_plugins(path):
    return not path.name.startswith(("flanneld", "host-local"))


@pytest.mark.parametrize("path", corpus_files("recorded/windows/*.json", is_plugins))
def test_leaves_what_upstream_leaves(windows, sim, path):
    recording = json.loads(path.read_text())
    sim.load(recording["hns_before"])
    restore(windows, recording)
    if path.stem.endswith("create-fails"):
        sim.fail("HcnCreateEndpoint|HNSCall POST")
    mappings = recording["stdin"].get("runtimeConfig", {}).get("portMappings", [])
    if mappings and (recording["env"]["CNI_COMMAND"], recording["env"]["CNI_NETNS"]) == (
        "ADD",
        "none",
    ):
        # Upstream drops the hostIP, and so opens the port on every address.
        assert "hostIP" in windows.plugin(recording["stdin"], recording["env"]).error(2)
        assert sim.writes() == []
        restore(windows, recording)
        del mappings[1]["hostIP"]
        if record := recording["files_after"].get(RECORD):
            recording["files_after"][RECORD] = record.replace('"hostIP":"192.0.2.10",', "")

    answer = windows.plugin(recording["stdin"], recording["env"])

    difference = DIFFERENCES.get(path.stem, {})
    if path.stem.endswith(ACCEPTED):
        assert list(map(documents.addresses, sim.all("Endpoint"))) == [[answer.address()]]
        return
    twin = difference.get("as_in")
    expected = json.loads(path.with_stem(twin).read_text()) if twin else recording
    apply(difference, expected)
    endpoints = expected["hns_after"]["endpoints"]
    assert list(map(comparable, sim.all("Endpoint"))) == list(map(comparable, endpoints))
    assert sim.all("Network") == expected["hns_after"]["networks"]
    if expected["exit_code"]:
        answer.error(next(code for case, code in CODES.items() if path.stem.endswith(case)))
        assert without_cursor(windows.state_files()) == without_cursor(expected["files_after"])
    else:
        assert without_macs_from_hns(answer.ok()) == without_macs_from_hns(expected["stdout"])
        files = windows.state_files()
        if "address" in difference:
            del files[RECORD]
        assert files == expected["files_after"]
