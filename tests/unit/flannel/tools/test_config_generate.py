"""pyflannel config, with no cluster to ask."""

import argparse
import json
from dataclasses import replace

import pytest
import yaml

from flannel.cli import pyflannel
from flannel.cli.commands import config
from flannel.tools.config.presets import PRESETS
from hns.testing import documents
from tests.simulator import model
from tests.support.calls import SUBNET_ENV
from tests.support.hosts import MIXED_NET_CONF
from tests.support.windows_node import BRIDGE, OVERLAY

WINDOWS = ("--os=windows", "--node-ip=192.0.2.10")
HOST_GW = (*WINDOWS, "--backend=host-gw")


@pytest.fixture
def generate(client):
    """As `pyflannel install` calls it, on a Windows node."""

    def call(*flags):
        parser = argparse.ArgumentParser()
        config.add_arguments(parser)
        parser.add_argument("--os")
        return config.generate(parser.parse_args(flags, argparse.Namespace(client=client)))

    return call


def delegate(made):
    return json.loads(made.conflist)["plugins"][0]["delegate"]


def settings(made, kind):
    bodies = (each["value"] for each in delegate(made)["policies"])
    return [body["Settings"] for body in bodies if body["Type"] == kind]


@pytest.mark.parametrize(
    ("backend", "network", "spared", "routed"),
    [
        ("overlay", OVERLAY, [], []),
        ("bridge", BRIDGE, ["192.0.2.0/24"], [f"{model.MANAGEMENT_IP}/32"]),
    ],
)
def test_a_generated_conflist_attaches_a_windows_pod(
    generate, start, on_hns, sim, tmp_path, backend, network, spared, routed
):
    start(network).reconcile()
    (tmp_path / "subnet.env").write_text(SUBNET_ENV)
    conflist = json.loads(generate(f"--backend={backend}", "--lan=192.0.2.0/24").conflist)
    here = {"dataDir": str(tmp_path)}
    call = conflist | conflist["plugins"][0] | here | {"ipam": here}
    assert on_hns("ADD", call | {"subnetFile": f"{tmp_path}/subnet.env"}).address() == "10.244.1.3"
    (pod,) = (each for each in sim.all("Endpoint") if each["Name"].startswith("pod1"))
    assert documents.settings(pod, "OutBoundNAT") == [
        {"Exceptions": ["10.96.0.0/12", "10.244.0.0/16", *spared]}
    ]
    assert documents.settings(pod, "SDNRoute") == [
        {"DestinationPrefix": each, "NeedEncap": True} for each in ["10.96.0.0/12", *routed]
    ]
    assert pod["Dns"]["ServerList"] == ["10.96.0.10"]


def test_this_hosts_address_is_found_and_the_daemon_left_to_follow_it(generate):
    made = generate("--node-name=Win1")
    assert settings(made, "ProviderAddress") == [{"ProviderAddress": model.MANAGEMENT_IP}]
    assert f"from this host's default route: --node-ip={model.MANAGEMENT_IP}" in made.notes
    assert made.daemon_flags == [
        "--kube-subnet-mgr",
        "--ip-masq",
        r"--kubeconfig-file=C:\etc\kubernetes\kubelet.conf",
        r"--net-config-path=C:\etc\kube-flannel\net-conf.json",
        "--node-name=win1",
        r"--cni-conf-dir=C:\etc\cni\net.d",
    ]
    assert json.loads(made.files[r"C:\etc\kube-flannel\net-conf.json"]) == MIXED_NET_CONF
    assert made.files[r"C:\etc\cni\net.d\10-flannel.conflist"] == made.conflist
    assert (made.bin_dir, made.windows_port) == (r"C:\opt\cni\bin", 4789)


def test_exceptions_and_routes_are_merged(generate):
    services, more = "10.96.0.0/16,10.97.0.0/16,fd00::/108", "10.245.0.0/16,10.96.5.0/24"
    made = generate(*WINDOWS, f"--service-cidr={services}", f"--nat-exception={more}")
    assert settings(made, "OutBoundNAT") == [{"Exceptions": ["10.96.0.0/15", "10.244.0.0/15"]}]
    assert settings(made, "SDNRoute") == [{"DestinationPrefix": "10.96.0.0/15", "NeedEncap": True}]


def test_dual_stack_is_for_linux_and_windows_stays_ipv4(generate):
    made = generate(*WINDOWS, "--cluster-cidr=fd00:10:244::/48,10.244.0.0/16")
    dual_stack = {"EnableIPv6": True, "IPv6Network": "fd00:10:244::/48"}
    assert json.loads(made.net_conf) == MIXED_NET_CONF | dual_stack
    assert b"fd00" not in made.conflist


@pytest.mark.parametrize("system", ["linux", "windows"])
@pytest.mark.parametrize("preset", [name for name in PRESETS if name != "edge"])
def test_what_each_preset_writes_passes_the_check(preset, system, tmp_path, capsys):
    flags = [f"--preset={preset}", f"--os={system}", f"--output-dir={tmp_path}"]
    assert pyflannel.main(["config", *flags]) == 0
    paths = [str(path) for path in tmp_path.glob("net-conf.json")]
    services = f"--service-cidr={PRESETS[preset].service_cidr}"
    for path in tmp_path.glob("*.conflist"):
        capsys.readouterr()
        assert pyflannel.main(["config", "check", str(path), *paths, services, "--json"]) == 0
    verdicts = {each["verdict"] for each in json.loads(capsys.readouterr().out)["findings"]}
    assert verdicts <= ({"ok"} if paths else {"ok", "not checked"})


def test_k3s_keeps_its_daemon_and_is_pointed_at_our_net_conf(generate):
    made = generate("--preset=k3s")
    drop_in = yaml.safe_load(made.files[r"C:\etc\rancher\k3s\config.yaml.d\50-pyflannel.yaml"])
    assert json.loads(made.files[drop_in["flannel-conf"]])["Network"] == "10.42.0.0/16"
    assert made.daemon_flags is None
    assert delegate(made)["dns"]["nameservers"] == ["10.43.0.10"]


def test_rke2_gets_only_a_conflist_that_comes_before_the_one_that_it_rewrites(generate):
    made = generate("--preset=rke2")
    (path,) = made.files
    assert path < r"C:\var\lib\rancher\rke2\agent\etc\cni\07-flannel.conflist"
    assert path.startswith(r"C:\var\lib\rancher\rke2\agent\etc\cni\0")
    assert made.daemon_flags is None
    assert "`cni: flannel`" in " ".join(made.notes)


def test_the_nodes_own_net_conf_keeps_its_settings(generate, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Here a Windows path is the name of a file.
    path = tmp_path / PRESETS["kubeadm"].windows.net_conf_path
    path.write_text('{"Network": "10.32.0.0/12", "Backend": {"name": "vxlan0", "type": "vxlan"}}')
    made = generate()
    assert json.loads(made.conflist)["name"] == "vxlan0"
    assert json.loads(made.net_conf)["Network"] == "10.32.0.0/12"
    assert json.loads(generate("--no-discovery").net_conf) == MIXED_NET_CONF
    path.write_text("{")
    assert "no settings are kept from" in generate().notes[0]


def test_a_file_that_would_shadow_ours_is_named(generate, tmp_path):
    for name in ("0-containerd-nat.conf", "10-flannel.conflist", "99-loopback.conf"):
        (tmp_path / name).write_text("{}")
    (said,) = (note for note in generate(f"--conf-dir={tmp_path}").notes if "move" in note)
    assert "0-containerd-nat.conf" in said


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--service-cidr=<ServiceCIDR>"], "--service-cidr: '<ServiceCIDR>' is not"),
        (["--cluster-cidr=10.244.1.0/16"], "--cluster-cidr: 10.244.1.0/16 has host bits"),
        (["--cluster-cidr=10.1.0.0/16,10.2.0.0/16"], "one of each family"),
        (["--cluster-cidr=10.0.0.0/8"], "overlaps 10.96.0.0/12, which is --service-cidr (from"),
        ([*WINDOWS, "--cluster-cidr=192.0.0.0/16"], "holds the node's own address"),
        ([*WINDOWS, "--dns=10.43.0.10"], "--dns: 10.43.0.10 is outside 10.96.0.0/12"),
        ([*WINDOWS, "--service-cidr=fd00::/108"], "needs an IPv4 range"),
        ([*WINDOWS, "--domain=a b"], "--domain: 'a b' must hold only"),
        ([*WINDOWS, "--vni=1"], "Windows needs 4096 to 65535, not 1"),
        ([*WINDOWS, "--preset=rke2", "--vni=5000"], "needs vxlan with VNI 4096"),
        ([*HOST_GW, "--preset=k3s"], "needs vxlan with VNI 4096"),
        ([*HOST_GW, "--lan=198.51.100.0/24"], "does not hold the node's address"),
        ([*HOST_GW, "--mtu=1400"], "--mtu: only vxlan has this"),
        (["--os=windows", "--backend=host-gw"], "needs --node-ip"),
        (["--node-ip=198.51.100.7"], "this host has 192.0.2.10, not 198.51.100.7"),
        (["--node-name=a;b"], "--node-name: 'a;b' must hold only"),
        (["--port=70000"], "--port: '70000' is not a whole number from 1 to 65535"),
        (["--backend=udp"], "'udp' is not vxlan or host-gw"),
        (["--cni-version=2.0"], "cniVersion '2.0' is not supported"),
        (["--kubeconfig=absent"], "cannot read absent"),
    ],
)
def test_bad_settings_are_named_and_nothing_is_written(client, tmp_path, capsys, flags, problem):
    assert pyflannel.main(["config", *flags, f"--output-dir={tmp_path}/out"], client=client) == 1
    assert problem in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_standard_output_is_only_what_was_asked_for(capsys):
    assert pyflannel.main(["config", "--os=linux", "--print=net-conf"]) == 0
    printed, said = capsys.readouterr()
    assert json.loads(printed) == MIXED_NET_CONF
    assert "from the kubeadm preset, unconfirmed: --cluster-cidr=10.244.0.0/16" in said
    assert pyflannel.main(["config", "--os=linux", "--json"]) == 0
    assert (
        json.loads(capsys.readouterr().out)["files"]["/etc/kube-flannel/net-conf.json"] == printed
    )


def test_a_windows_nodes_network_and_conflist_are_kept(generate, start, tmp_path):
    start(replace(OVERLAY, vni=5000, name="vxlan0")).reconcile()
    acl = {"name": "EndpointPolicy", "value": {"Type": "ACL", "Action": "Block", "LocalPort": 22}}
    values = [
        {"Type": "OutBoundNAT", "ExceptionList": ["10.244.0.0/16", "10.8.0.0/16", "172.16.0.0/12"]},
        {"Type": "ROUTE", "DestinationPrefix": "10.8.0.0/16", "NeedEncap": True},
    ]
    policies = [acl, *({"name": "EndpointPolicy", "value": each} for each in values)]
    theirs = {
        "type": "sdnoverlay",
        "dns": {"Nameservers": ["10.8.0.53"]},
        "AdditionalArgs": policies,
    }
    path, flags = tmp_path / "10-flannel.conflist", (f"--conf-dir={tmp_path}", "--no-discovery")
    plugins = [{"type": "flannel", "delegate": theirs}, {"type": "audit"}]
    path.write_text(json.dumps({"cniVersion": "0.3.0", "name": "vxlan0", "plugins": plugins}))
    made = generate(*flags)
    backend = {"Type": "vxlan", "VNI": 5000, "Port": 4789, "Name": "vxlan0"}
    assert json.loads(made.net_conf)["Backend"] == backend
    assert json.loads(made.conflist)["plugins"][1:] == plugins[1:]
    spared = ["10.8.0.0/16", "10.244.0.0/16", "172.16.0.0/12"]
    assert settings(made, "OutBoundNAT") == [{"Exceptions": spared}]
    assert acl in delegate(made)["policies"]
    assert delegate(made)["dns"]["nameservers"] == ["10.8.0.53"]
    path.write_bytes(made.conflist)
    assert generate(*flags).files == made.files
