"""Replays what upstream's plugins were recorded doing, and compares what is left in HNS."""

import json

import pytest

from tests.support.calls import v2
from tests.support.tools import corpus_files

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
}


def comparable(endpoint):
    """Without what HNS itself chooses, and with policies in a fixed order."""
    kept = {key: value for key, value in endpoint.items() if key != "ID"}
    if kept["MacAddress"].startswith("00-15-5D"):
        del kept["MacAddress"]
    policies = sorted(json.dumps(policy, sort_keys=True) for policy in kept.get("Policies", []))
    return kept | {"Policies": policies}


def apply(difference, recording):
    for endpoint in recording["hns_after"]["endpoints"]:
        for policy in difference.get("without", []):
            endpoint["Policies"].remove(policy)
        endpoint.setdefault("Policies", []).extend(difference.get("with", []))
        if options := difference.get("dns_options"):
            endpoint["Dns"]["Options"] = recording["stdout"]["dns"]["options"] = options
        if gateway := difference.get("gateway"):
            endpoint["Routes"] = [{"NextHop": gateway, "DestinationPrefix": "0.0.0.0/0"}]
    if "exit_code" in difference:
        recording.update(exit_code=difference["exit_code"], stdout="")


def without_macs_from_hns(result):
    for interface in (result or {}).get("interfaces", []):
        if interface["mac"].startswith("00-15-5D"):
            del interface["mac"]
    return result or None


def without_cursor(files):
    return {path: content for path, content in files.items() if "last_reserved_ip" not in path}


@pytest.mark.parametrize(
    "path", corpus_files("recorded/windows/*-v2-*.json", lambda p: "dual-stack" not in p.name)
)
def test_leaves_what_upstream_leaves(windows, sim, path):
    recording = json.loads(path.read_text())
    sim.load(recording["hns_before"])
    for name, content in recording["files_before"].items():
        windows.write(name, content)
    if path.stem.endswith("create-fails"):
        sim.fail("HcnCreateEndpoint")

    answer = windows.plugin(recording["stdin"], recording["env"])

    difference = DIFFERENCES.get(path.stem, {})
    expected = json.loads(path.with_stem(difference.get("as_in", path.stem)).read_text())
    apply(difference, expected)
    endpoints = expected["hns_after"]["endpoints"]
    assert list(map(comparable, sim.all("Endpoint"))) == list(map(comparable, endpoints))
    assert sim.all("Network") == expected["hns_after"]["networks"]
    if expected["exit_code"]:
        answer.error(next(code for case, code in CODES.items() if path.stem.endswith(case)))
        assert without_cursor(windows.state_files()) == without_cursor(expected["files_after"])
    else:
        assert without_macs_from_hns(answer.ok()) == without_macs_from_hns(expected["stdout"])
        assert windows.state_files() == expected["files_after"]
