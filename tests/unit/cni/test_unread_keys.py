"""Every key is honoured, or is named by ADD and by `config check` alike."""

import pytest

from cni.config import Field
from flannel.model import netconf
from flannel.tools.config.checks import Context, check_conflist
from tests.support.calls import SUBNET_ENV, policies, v2

SUBNET = "10.244.1.0/24"
ROUTE = v2("SDNRoute", DestinationPrefix="10.96.0.0/12", NeedEncap=True)
QOS = "MaximumOutgoingBandwidthInBytes"
HOST_GW = netconf.parse(
    Field({"Network": "10.244.0.0/16", "Backend": {"Type": "host-gw"}}), windows=True
)


@pytest.fixture
def make(sim, tmp_path):
    def config(plugin, delegate=None, **keys):
        sim.add_network("cbr0", "Overlay" if plugin.endswith("overlay") else "L2Bridge")
        made = {"cniVersion": "1.0.0", "name": "cbr0", "type": plugin}
        made["ipam"] = {"type": "host-local", "subnet": SUBNET, "dataDir": str(tmp_path)}
        if delegate is not None:
            (tmp_path / "env").write_text(SUBNET_ENV)
            made |= {"type": "flannel", "delegate": {"type": plugin, **delegate}}
            made |= {"subnetFile": str(tmp_path / "env"), "dataDir": str(tmp_path / "saved")}
            del made["ipam"]["subnet"]
        return made | keys | {"ipam": made["ipam"] | keys.get("ipam", {})}

    return config


def said(config, code, **context):
    findings = check_conflist(Field(config), "file", Context(True, **context))
    assert [each for each in findings if each.code == "conflist" and each.verdict != "ok"] == []
    return [each.cause.removeprefix("file: ") for each in findings if each.code == code]


def sent(sim, kind):
    return [p["Settings"] for p in sim.all("Endpoint")[0]["Policies"] if p["Type"] == kind]


@pytest.mark.parametrize(
    ("plugin", "delegate", "keys", "named"),
    [
        ("win-bridge", None, {"AdditionalArgs": policies(ROUTE)}, "AdditionalArgs"),
        ("win-bridge", None, {"additionalRoutes": [{"gw": "10.244.1.2"}]}, "additionalRoutes"),
        ("win-bridge", None, {"endpointMacPrefix": "02-11"}, "endpointMacPrefix"),
        ("win-bridge", None, {"subnetFile": "/x"}, "subnetFile"),
        ("win-bridge", None, {"mtu": 1400}, "mtu"),
        ("win-bridge", None, {"ipam": {"routes": [{"GW": "10.244.1.9"}]}}, "ipam.routes[0]"),
        (
            "win-overlay",
            None,
            {"optionalFlags": {"loopbackDSR": True}},
            "optionalFlags.loopbackDSR",
        ),
        ("win-overlay", None, {"dns": {"servers": ["10.96.0.10"]}}, "dns.servers"),
        ("win-overlay", None, {"Polices": policies(ROUTE)}, "Polices"),
        ("sdnbridge", None, {"Policies": policies(ROUTE)}, "Policies"),
        ("sdnbridge", None, {"loopbackDSR": True}, "loopbackDSR"),
        ("sdnbridge", None, {"master": "Ethernet"}, "master"),
        ("sdnbridge", None, {"additionalRoutes": [{"gw": "10.244.1.2"}]}, "additionalRoutes"),
        ("sdnbridge", None, {"ipam": {"environment": "mas"}}, "ipam.environment"),
        ("sdnbridge", None, {"ipam": {"ipAddress": "10.244.1.9"}}, "ipam.ipAddress"),
        ("sdnoverlay", None, {"capabilities": {"dnsCapabilities": True}}, "capabilities.dnsCap"),
        ("sdnoverlay", None, {"optionalFlags": {"enableDualStack": True}}, "optionalFlags.enable"),
        ("win-overlay", {}, {"policies": policies(ROUTE)}, "policies"),
        ("win-overlay", {}, {"loopbackDSR": True}, "loopbackDSR"),
        ("win-overlay", {}, {"ipam": {"subnet": "10.9.0.0/24"}}, "ipam.subnet"),
        ("win-overlay", {"ipMasq": False}, {}, "delegate.ipMasq"),
        ("win-overlay", {"capabilities": {"dns": True}}, {}, "delegate.capabilities"),
        ("sdnoverlay", {"isDefaultGateway": True}, {}, "delegate.isDefaultGateway"),
    ],
)
def test_add_and_config_check_name_the_same_key(on_hns, make, plugin, delegate, keys, named):
    config = make(plugin, delegate, **keys)
    answer = on_hns("ADD", config)
    answer.ok()
    (warning,) = answer.stderr.decode().splitlines()
    assert warning.startswith(f"warning: {named}")
    assert said(config, "unread-key") == [warning.removeprefix("warning: ")]


def test_what_containerd_sends_gives_no_warning(on_hns, make, sim):
    runtime = {
        "portMappings": [{"HostPort": 8080, "ContainerPort": 80, "Protocol": "tcp", "HostIP": ""}],
        "dns": {"Servers": ["10.96.0.10"], "Searches": ["cluster.local"], "Options": None},
        "bandwidth": {"IngressRate": 0, "EgressRate": 8_000_000, "EgressBurst": 2**32 - 1},
    }
    delegate = {"apiVersion": 2, "optionalFlags": {"localRoutedPortMapping": True}}
    capabilities = dict.fromkeys(runtime, True)
    config = make("win-bridge", delegate, runtimeConfig=runtime, capabilities=capabilities)
    assert on_hns("ADD", config).stderr == b""
    assert sent(sim, "QOS") == [{QOS: 1_000_000}]
    assert [each["Flags"] for each in sent(sim, "PortMapping")] == [1]


def test_a_pod_cannot_raise_the_configs_limit_and_ingress_is_named(on_hns, make, sim):
    runtime = {"bandwidth": {"egressRate": 8_000_000, "egressBurst": 9000, "ingressRate": 5}}
    config = make("win-overlay", runtimeConfig=runtime, policies=policies(v2("QOS", **{QOS: 500})))
    warnings = on_hns("ADD", config).stderr
    assert sent(sim, "QOS") == [{QOS: 500}]
    assert (b"ingressRate is not" in warnings, b"egressBurst is not" in warnings) == (True, True)


@pytest.mark.parametrize("ipam_type", [None, "host-local"])
def test_sdnbridge_takes_its_gateway_from_a_route(on_hns, make, ipam_type):
    config = make("sdnbridge", ipam={"routes": [{"GW": "10.244.1.2"}]})
    if not ipam_type:
        config["ipam"] = {"subnet": SUBNET, "routes": config["ipam"]["routes"]}
    (ip,) = on_hns("ADD", config).ok()["ips"]
    assert ip["gateway"] == "10.244.1.2"
    assert said(config, "bridge-gateway", net_confs=HOST_GW) == []


def test_sdnbridge_on_host_gw_needs_the_hosts_gateway(make):
    config = make("sdnbridge", {})
    assert len(said(config, "bridge-gateway", net_confs=HOST_GW)) == 1
    config["delegate"]["optionalFlags"] = {"forceBridgeGateway": True}
    assert said(config, "bridge-gateway", net_confs=HOST_GW) == []


def test_pods_without_nat_are_warned_of(make):
    config, services = make("win-overlay", {}), [Field("10.96.0.0/12").prefix()]
    assert "pods get no NAT" in said(config, "nat-missing", ip_masq=False)[0]
    assert said(config, "nat-service-range", ip_masq=False, service_cidrs=services) == []
    assert said(config, "nat-missing", ip_masq=True) == []


def test_one_namespaces_search_list_is_warned_of(make):
    config = make("win-overlay", {"dns": {"search": ["default.svc.cluster.local"]}})
    assert "every namespace search default.svc" in said(config, "dns-search")[0]
    assert said(config | {"capabilities": {"dns": True}}, "dns-search") == []


def test_a_key_beside_the_plugins_is_named(make):
    conflist = {"name": "cbr0", "capabilities": {"dns": True}, "plugins": [make("win-overlay", {})]}
    assert said(conflist, "unread-key")[0].startswith("capabilities is not read")


def test_the_old_name_of_the_dns_capability_gives_no_server(make):
    config = make("win-overlay", {}, capabilities={"dnsCapabilities": True})
    assert said(config, "dns-missing") == ["pods get no DNS server"]
