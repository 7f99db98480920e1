"""The Helm chart, rendered by Helm and read by what will read it on a node."""

import json
import re

import pytest
import yaml

from cni.config import Field
from flannel.build import VERSION
from flannel.daemon import flags
from flannel.model import netconf
from tests.support.manifest import DEPLOY, helm_template
from tests.support.tools import ROOT, examples

LINUX_ONLY = {"windows": {"enabled": False}}


def rendered(values):
    documents = filter(None, yaml.safe_load_all(helm_template(values).stdout))
    return {(each["kind"], each["metadata"]["name"]): each for each in documents}


def configs(objects, *, windows=False):
    text = objects["ConfigMap", "kube-flannel-cfg"]["data"]["net-conf.json"]
    return netconf.parse(Field(json.loads(text)), windows=windows)


def pod(objects, system):
    return objects["DaemonSet", f"pyflannel-{system}"]["spec"]["template"]


def daemon_words(objects, system):
    (container,) = pod(objects, system)["spec"]["containers"]
    return (container.get("command") or container["args"])[1:]


def test_the_manifest_is_the_charts_rendering():
    written = (DEPLOY / "pyflannel.yaml").read_text()
    assert helm_template().stdout.decode() == written, "run `make manifest`"
    assert yaml.safe_load((DEPLOY / "chart/Chart.yaml").read_text())["appVersion"] == VERSION
    assert set(re.findall(r"/pyflannel[\w-]*:(\S+)", written)) == {VERSION}


def test_the_daemon_reads_the_values_as_they_were_meant():
    values = {
        "podCIDR": "10.32.0.0/12",
        "podCIDRv6": "fd00:32::/48",
        "backend": {"vni": 1234567, "port": 8472, "mtu": 1400, "directRouting": True},
        "enableNFTables": True,
        "natExceptions": ["192.168.0.0/16", "fd00:1::/64"],
        "tunnelSources": ["198.51.100.0/24"],
        "linux": {"extraArgs": ["--iface-regex=^eth[0-9]: #"]},
        "metrics": {"enabled": False, "port": 9000},
    }
    objects = rendered(values | LINUX_ONLY | {"podCIDRv6": ""})
    (four,) = configs(objects)
    assert (str(four.network), four.vni, four.port, four.mtu) == (
        "10.32.0.0/12",
        1234567,
        8472,
        1400,
    )
    assert (four.direct_routing, four.prefers_nftables) == (True, True)
    listed = [*four.nat_exceptions, *four.tunnel_sources]
    assert list(map(str, listed)) == ["192.168.0.0/16", "198.51.100.0/24"]
    given = flags.parse(daemon_words(objects, "linux"))
    assert (given.healthz_ip, given.healthz_port, given.report_status) == ("127.0.0.1", 9000, True)
    assert len(given.iface_regex) == 1
    probe = pod(objects, "linux")["spec"]["containers"][0]["livenessProbe"]["httpGet"]
    assert probe["host"] == given.healthz_ip
    assert not [name for _, name in objects if "windows" in name or "proxy" in name]

    _, six = configs(rendered(values | {"backend": {}}))
    assert list(map(str, (six.network, *six.nat_exceptions))) == ["fd00:32::/48", "fd00:1::/64"]


def test_the_guides_values_reach_both_systems():
    values = yaml.safe_load(examples("helm.md", "yaml")[0])
    objects = rendered(values | {"images": values["images"] | {"pullSecrets": ["login"]}})
    assert configs(objects, windows=True)[0].nat_exceptions == configs(objects)[0].nat_exceptions
    pods = [
        o["spec"]["template"]["spec"] for (kind, _), o in objects.items() if kind == "DaemonSet"
    ]
    images = {c["image"] for each in pods for c in each["containers"] + each["initContainers"]}
    assert images == set(values["images"].values())
    assert [each["imagePullSecrets"] for each in pods] == [[{"name": "login"}]] * 3


def test_only_a_value_that_needs_a_restart_changes_the_pods():
    def changed(values):
        after = rendered(values)
        return [each for each in ("linux", "windows") if pod(after, each) != pod(before, each)]

    before = rendered({})
    assert changed({"natExceptions": ["192.0.2.0/24"], "tunnelSources": ["192.0.2.1"]}) == []
    assert changed({"chainedPlugins": [{"type": "sbr"}]}) == ["linux"]
    assert changed({"backend": {"type": "host-gw"}}) == ["linux", "windows"]


def test_network_policy_brings_its_own_role():
    objects, role = rendered({"networkPolicy": {"enabled": True}}), "pyflannel-network-policy"
    assert all("--network-policy" in daemon_words(objects, each) for each in ("linux", "windows"))
    assert "--dsr" in str(objects)
    assert "--dsr" not in str(rendered({}))
    assert objects.keys() - rendered({}).keys() == {
        ("ClusterRole", role),
        ("ClusterRoleBinding", role),
    }
    assert [each["name"] for each in objects["ClusterRoleBinding", role]["subjects"]] == ["flannel"]


def test_the_operators_objects_find_the_pods_and_carry_the_rules():
    objects = rendered({"metrics": {"podMonitor": True, "prometheusRule": True}})
    rules = yaml.safe_load((DEPLOY / "chart/files/alerts.yaml").read_text())
    assert objects["PrometheusRule", "pyflannel"]["spec"] == rules
    monitor = objects["PodMonitor", "pyflannel"]["spec"]
    for system in ("linux", "windows"):
        template = pod(objects, system)
        assert monitor["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
        (port,) = template["spec"]["containers"][0]["ports"]
        assert port["name"] == monitor["podMetricsEndpoints"][0]["port"]
        assert port["containerPort"] == flags.parse(daemon_words(objects, system)).healthz_port


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"backend": {"vni": 1}}, "Windows needs backend.vni"),
        ({"backend": {"directRouting": True}}, "windows.enabled=false"),
        ({"backend": {"type": "wireguard"}}, "host-gw"),
        ({"backend": {"type": "host-gw", "mtu": 1400}}, "no effect"),
        ({"podCidr": "10.32.0.0/12"}, "podCidr"),
        ({"natExceptions": "192.0.2.0/24"}, "natExceptions"),
        ({"chainedPlugins": [{"capabilities": {}}]}, "type"),
        ({"windows": {"apiServer": {"host": ""}}}, "set windows.apiServer.host"),
        ({"metrics": {"enabled": False, "podMonitor": True}}, "need metrics.enabled"),
    ],
)
def test_values_that_cannot_work_are_refused(values, named):
    done = helm_template(values, check=False)
    assert done.returncode == 1
    assert named in done.stderr.decode()


def test_every_value_is_documented():
    page = (ROOT / "docs/helm.md").read_text()
    for key, value in yaml.safe_load((DEPLOY / "chart/values.yaml").read_text()).items():
        for name in [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key]:
            assert f"`{name}" in page
