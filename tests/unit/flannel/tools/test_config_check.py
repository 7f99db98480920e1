"""pyflannel config check."""

import json
import re

import pytest
import yaml

from flannel.cli import pyflannel
from tests.support.calls import policies, stock_conflist, v2
from tests.support.hosts import MIXED_NET_CONF
from tests.support.tools import ROOT, corpus_files

PODS, SERVICES = "10.244.0.0/16", "10.96.0.0/12"
KNOWN = (f"--service-cidr={SERVICES}", "--node-ip=192.0.2.10")
ROUTE = v2("SDNRoute", DestinationPrefix=SERVICES, NeedEncap=True)
LINUX_DEFAULT = {"Network": PODS, "Backend": {"Type": "vxlan"}}


def sparing(*exceptions, more=(ROUTE,)):
    return {"policies": policies(v2("OutBoundNAT", Exceptions=list(exceptions)), *more)}


def windows(delegate=None, plugin=None, **top):
    ours = {"type": "win-overlay", "dns": {"nameservers": ["10.96.0.10"]}} | sparing(PODS, SERVICES)
    first = {"type": "flannel", "delegate": ours | (delegate or {})} | (plugin or {})
    return {"cniVersion": "1.0.0", "name": "flannel.4096", "plugins": [first]} | top


def standalone(subnet, *exceptions):
    ipam = {"type": "host-local", "subnet": subnet}
    return windows(
        plugins=[windows()["plugins"][0]["delegate"] | sparing(*exceptions) | {"ipam": ipam}]
    )


def manifest(net_conf, *systems, verbs=("list", "watch", "patch")):
    data = {"cni-conf.json": json.dumps(stock_conflist()), "net-conf.json": json.dumps(net_conf)}
    pods = ({"spec": {"nodeSelector": {"kubernetes.io/os": system}}} for system in systems)
    rule = {"resources": ["nodes", "nodes/status"], "verbs": list(verbs)}
    objects = [
        {"kind": "ClusterRole", "rules": [rule]},
        {"kind": "ConfigMap", "metadata": {"name": "cfg"}, "data": data},
        *({"kind": "DaemonSet", "spec": {"template": pod}} for pod in pods),
    ]
    return yaml.safe_dump_all(objects)


@pytest.fixture
def check(tmp_path, capsys):
    """Returns the findings that are not ok, as "verdict code: cause"."""

    def call(files, *flags):
        for name, content in files.items():
            written = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / name).write_text(written)
        paths = [str(tmp_path / name) for name in files]
        code = pyflannel.main(["config", "check", *paths, *flags, "--json"])
        findings = json.loads(capsys.readouterr().out)["findings"]
        assert code == any(each["verdict"] == "fail" for each in findings)
        lines = ("{verdict} {code}: {cause}".format(**each) for each in findings)
        return [line.replace(f"{tmp_path}/", "") for line in lines if not line.startswith("ok")]

    return call


@pytest.mark.parametrize(
    ("conflist", "expected"),
    [
        (windows(sparing(PODS)), "fail nat-service-range: .*lack 10.96.0.0/12"),
        (windows(sparing(PODS, "10.96.0.0/16")), "fail nat-service-range: .*lack 10.96.0.0/12"),
        (windows(sparing(SERVICES)), "warn nat-cluster-range: .*our plugins add it"),
        (standalone("10.244.1.0/24", SERVICES), "fail nat-cluster-range: .*lack 10.244.0.0/16"),
        (standalone("10.9.1.0/24", PODS, SERVICES), "fail ipam-range: .*10.9.1.0/24, outside"),
        (standalone("10.244.1.1/24"), r"fail conflist: .*plugins\[0\].ipam.subnet: .*host bits"),
        (windows(sparing(PODS, SERVICES, more=())), "warn service-route: "),
        (windows(sparing(PODS, SERVICES, "192.0.2.0/24")), "warn nat-lan: .*192.0.2.0/24"),
        (
            windows(sparing("<ServiceCIDR>")),
            r"fail conflist: .*delegate.policies\[0\].*placeholder",
        ),
        (
            windows(sparing(PODS, SERVICES, more=[ROUTE, {"Type": "PA", "PA": "192.0.2.99"}])),
            "warn provider-address: .*192.0.2.99",
        ),
        (windows({"dns": {"nameservers": ["10.43.0.10"]}}), "fail dns-range: .*10.43.0.10"),
        (
            windows({"dns": {"nameservers": ["10.43.0.10"]}}, {"capabilities": {"dns": True}}),
            "warn dns-range: ",
        ),
        (windows({"dns": {}}, {"capabilities": {"portMappings": True}}), "warn dns-missing: "),
        (windows(name="vxlan0"), "fail network-name: .*vxlan0, and the daemon makes flannel.4096"),
        (windows({"type": "win-bridge"}), "fail plugin-backend: "),
        (windows({"name": "other"}), "fail conflist: .*at the top level"),
        (windows(plugin=sparing(PODS)), r"warn unread-key: .*plugins\[0\].policies"),
        (windows(cniVersion="1.1.0"), "warn cni-version: .*containerd 1.6"),
        (windows(cniVersion="9"), "fail conflist: .*'9' is not supported"),
        (windows(plugins=[*windows()["plugins"], {"type": "portmap"}]), "fail conflist-system: "),
        (windows(plugins=[{"type": "calico"}]), "fail conflist-foreign: "),
        (windows(plugins=[7]), r"fail conflist: .*plugins\[0\]: 7 is not an object"),
        (windows(plugins=[{"type": "flannel"}]), "warn default-route: "),
        (windows({"type": "macvlan"}), "not checked conflist-delegate: "),
    ],
)
def test_each_mistake_in_a_conflist_is_its_only_finding(check, conflist, expected):
    (found,) = check({"10.conflist": conflist, "net-conf.json": MIXED_NET_CONF}, *KNOWN)
    assert re.match(expected, found)
    assert ": 10.conflist: " in found


@pytest.mark.parametrize(
    "conflist",
    [
        windows(),
        windows(sparing(PODS, "10.96.0.0/13", "10.104.0.0/13")),
        windows({"dns": {"nameservers": ["169.254.20.10"]}}),
        stock_conflist(),
    ],
)
def test_a_good_conflist_has_no_findings(check, conflist):
    assert check({"10.conflist": conflist, "net-conf.json": MIXED_NET_CONF}, *KNOWN) == []


def test_what_is_unknown_is_not_checked_and_does_not_fail(check):
    codes = ("network-name", "nat-cluster-range", "nat-service-range", "dns-range")
    found = check({"10.conflist": windows(sparing(PODS))})
    assert [line.partition(":")[0] for line in found] == [f"not checked {code}" for code in codes]


def test_a_linux_conflist_fails_on_windows(check):
    (found,) = check({"10.conflist": stock_conflist()}, "--os=windows")
    assert "fail conflist-system: 10.conflist: the plugin portmap" in found


@pytest.mark.parametrize(
    ("backend", "flags", "expected"),
    [
        ({}, [], "warn net-conf-mixed: .*Linux takes it for VNI 1 on port 8472"),
        ({"VNI": 4096}, [], "warn net-conf-mixed: .*VNI 4096 on port 8472"),
        ({"VNI": 1}, [], "warn net-conf-mixed: .*Windows nodes cannot use it"),
        ({"VNI": 1}, ["--os=windows"], "fail net-conf: .*Backend.VNI"),
        ({"Port": 70000}, [], "fail net-conf: .*Backend.Port: 70000"),
        (MIXED_NET_CONF["Backend"] | {"MUT": 1400}, [], "warn unread-key: .*Backend.MUT"),
    ],
)
def test_net_conf_is_read_as_both_systems_would(check, backend, flags, expected):
    net_conf = {"Network": PODS, "Backend": {"Type": "vxlan", **backend}}
    (found,) = check({"net-conf.json": net_conf}, *flags)
    assert re.match(expected, found)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (manifest(LINUX_DEFAULT, "linux"), r"warn net-conf-mixed: k.yml \(cfg/net-conf.json\)"),
        (manifest(LINUX_DEFAULT, "linux", "windows"), "fail net-conf-mixed: "),
        (
            manifest(MIXED_NET_CONF, verbs=["list", "watch"]),
            "fail manifest-rbac: .*patch on nodes/",
        ),
        (manifest(MIXED_NET_CONF).replace("4789", "4789,"), r"fail unreadable: .*\(cfg/.*comma"),
        ("kind: Pod", "fail unreadable: k.yml: not a conflist"),
        ("a: [", "fail unreadable: k.yml: not valid YAML at line"),
    ],
)
def test_a_manifest_is_checked_through_to_its_config_map(check, content, expected):
    (found,) = check({"k.yml": content})
    assert re.match(expected, found)


def test_a_file_that_the_runtime_cannot_load_fails_only_in_its_directory(check, tmp_path):
    (found,) = check({"10.conflist": "\ufeff" + json.dumps(stock_conflist())})
    assert found.startswith("warn conflist-unloadable: 10.conflist")
    assert check({}, str(tmp_path)) == [found.replace("warn", "fail")]


def test_a_missing_file_fails_and_the_others_are_still_checked(check):
    found = check({"net-conf.json": LINUX_DEFAULT}, "absent.conflist")
    assert [line.partition(":")[0] for line in found] == ["fail unreadable", "warn net-conf-mixed"]


@pytest.mark.parametrize("path", corpus_files("configs/*.conf*"))
def test_shipped_conflists_do_not_fail(check, path):
    assert not [line for line in check({}, str(path)) if line.startswith("fail")]


@pytest.mark.parametrize(
    ("top", "backend", "flags", "expected"),
    [
        ({"IPv6Network": "fd00::/48"}, {}, [], "IPv6Network has no effect while EnableIPv6 is not"),
        (
            {"NATExceptions": ["fd00::/8"]},
            {},
            [],
            "NATExceptions[0] has no effect while EnableIPv6",
        ),
        ({"SubnetLen": 26}, {}, [], "SubnetLen has no effect unless leases are in etcd"),
        ({"MTU": 1400}, {}, [], "MTU is not read"),
        ({}, {"EnableNFTables": True}, [], "Backend.EnableNFTables is not read by vxlan"),
        ({}, {"Name": "vxlan0"}, ["--os=linux"], "Backend.Name has no effect on Linux"),
        ({}, {"MTU": 1400}, ["--os=windows"], "Backend.MTU has no effect on Windows"),
        (
            {"Backend": {"Type": "host-gw", "VNI": 4096}},
            {},
            [],
            "Backend.VNI is not read by host-gw",
        ),
        ({"Backend": {"Type": "host-gw"}, "TunnelSources": ["192.0.2.7"]}, {}, [], "has no tunnel"),
    ],
)
def test_a_net_conf_key_with_no_effect_is_named(check, top, backend, flags, expected):
    net_conf = MIXED_NET_CONF | {"Backend": MIXED_NET_CONF["Backend"] | backend} | top
    (found,) = check({"net-conf.json": net_conf}, *flags)
    assert (found.startswith("warn unread-key"), expected in found) == (True, True), found


def with_daemon(namespace="kube-flannel", env=("NODE_NAME",), subject="kube-flannel"):
    container = {"command": ["/opt/bin/flanneld"], "env": [{"name": name} for name in env]}
    pod = {"spec": {"serviceAccountName": "flannel", "containers": [container]}}
    account = {"kind": "ServiceAccount", "name": "flannel", "namespace": subject}
    role, config_map = yaml.safe_load_all(manifest(MIXED_NET_CONF))
    binding = {"kind": "ClusterRoleBinding", "roleRef": {"name": "flannel"}, "subjects": [account]}
    daemon = {"metadata": {"name": "ds", "namespace": namespace}, "spec": {"template": pod}}
    role["metadata"] = {"name": "flannel"}
    return yaml.safe_dump_all([role, binding, config_map, {"kind": "DaemonSet"} | daemon])


def test_the_role_must_reach_the_daemon_and_allow_what_it_does(check):
    for good in (with_daemon(), with_daemon(None), with_daemon(env=["NODE_NAME", "POD_NAME"])):
        assert check({"k.yml": good}) == []
    (found,) = check({"k.yml": with_daemon(subject="kube-system")})
    assert re.match(
        "fail manifest-rbac: .*as kube-flannel/flannel.*name kube-system/flannel", found
    )
    (found,) = check({"k.yml": with_daemon(env=["POD_NAME", "POD_NAMESPACE"])})
    assert re.match("fail manifest-rbac: .*get on pods .*POD_NAME", found)


@pytest.mark.parametrize(("blank", "ranges"), [("", []), ("<ServiceCIDR>", ["$podSubnet"])])
def test_a_template_is_no_failure_and_its_other_keys_are_checked(check, blank, ranges):
    more = [v2("SDNROUTE", DestinationPrefix=blank, NeedEncap=True)]
    conflist = windows(sparing(*ranges, more=[*more, v2("ProviderAddress", ProviderAddress=blank)]))

    def holding(document):
        data = {"cni-conf.json": json.dumps(document), "net-conf.json": json.dumps(MIXED_NET_CONF)}
        return yaml.safe_dump({"kind": "ConfigMap", "metadata": {"name": "cfg"}, "data": data})

    (found,) = check({"k.yml": holding(conflist)}, *KNOWN)
    assert re.match("not checked conflist-template: .*Exceptions, DestinationPrefix, Prov", found)
    assert check({"k.yml": holding(conflist | {"name": "x"})})[0].startswith("fail network-name")
    assert check({"10.conflist": conflist}, *KNOWN)[0].startswith("fail conflist: ")


def test_the_config_behind_multus_is_checked(check, tmp_path):
    multus = {"name": "multus", "cniVersion": "1.0.0", "type": "multus"}
    assert (
        check({"00-multus.conf": multus | {"delegates": [stock_conflist()]}}, str(tmp_path)) == []
    )
    wrong = stock_conflist() | {"plugins": [{"type": "flannel", "delegate": {"mtu": "big"}}]}
    (found,) = check({"00-multus.conf": multus | {"delegates": [wrong]}}, str(tmp_path))
    assert re.match(r"fail conflist: 00-multus.conf: .*delegate.mtu", found)
    (found,) = check({"00-multus.conf": multus | {"clusterNetwork": "absent"}}, str(tmp_path))
    assert found.startswith("not checked conflist-order: 00-multus.conf is Multus's")


@pytest.mark.parametrize("dump", [yaml.safe_dump, json.dumps])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, None),
        ({"podCIDR": "10.244.1.0/25"}, "overlaps"),
        ({"podCIDR": "10.9.2.0/24"}, "b: its subnet 10.9.2.0/24 is outside"),
        ({"publicIP": "192.0.2.11"}, "192.0.2.11"),
        ({"publicIP": "10.244.9.9"}, "b: its publicIP 10.244.9.9 is in the Network"),
        ({"publicIp4": "192.0.2.12"}, "'publicIp4' is not one of"),
        ({"name": "a"}, "listed twice"),
    ],
)
def test_a_node_list_is_checked(check, dump, change, expected):
    first = {"name": "a", "publicIP": "192.0.2.11", "podCIDR": "10.244.1.0/24"}
    second = {"name": "b", "publicIP": "192.0.2.12", "podCIDR": "10.244.2.0/24"} | change
    found = check({"nodes.yaml": dump({"nodes": [first, second]}), "net-conf.json": MIXED_NET_CONF})
    assert bool(found) == bool(expected)
    assert all(line.startswith("fail node-list: nodes.yaml") and expected in line for line in found)


def test_a_lan_inside_the_service_range_is_refused(capsys):
    flags = ["--os=windows", "--backend=host-gw", "--node-ip=10.100.0.5", "--lan=10.100.0.0/24"]
    assert pyflannel.main(["config", "--no-discovery", *flags]) == 1
    assert re.search(
        "10.96.0.0/12.*--service-cidr|--service-cidr.*10.96.0.0/12", capsys.readouterr().err
    )


def test_every_code_is_documented():
    sources = "".join(path.read_text() for path in (ROOT / "flannel/tools/config").glob("*.py"))
    codes = set(re.findall(r'(?:Finding\([^,]+, |code, \w+ = )"([a-z-]+)"', sources))
    assert "dns-range" in codes
    page = (ROOT / "docs/configuration.md").read_text()
    assert {code for code in codes if f"`{code}`" not in page} == set()
