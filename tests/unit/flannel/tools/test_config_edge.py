"""The configs of a box at a site with no Kubernetes."""

import json

import pytest

from flannel.cli import pyflannel
from flannel.tools.config import edge

NEAR = "- {name: Till_1, publicIP: 192.0.2.10, podCIDR: 10.244.1.0/24}\n"
NEAR += "- {name: office, publicIP: 192.0.2.11, podCIDR: 10.244.2.0/24}\n"
FAR = "- {name: depot, publicIP: 198.51.100.7, podCIDR: 10.244.3.0/24}\n"


@pytest.fixture
def config(client, tmp_path, capsys, monkeypatch):
    def config(entries, *flags):
        (path := tmp_path / "nodes.yaml").write_text(f"nodes:\n{entries}")
        arguments = ["config", "--json", f"--nodes-file={path}", f"--conf-dir={tmp_path}", *flags]
        if pyflannel.main(arguments, client=client):
            return capsys.readouterr().err
        made = json.loads(capsys.readouterr().out)
        conflist, net_conf = map(json.loads, made["files"].values())
        return conflist["plugins"][0]["delegate"], net_conf, made["daemon_flags"]

    monkeypatch.setattr(edge, "_name_servers", lambda own: ["127.0.0.53", "192.0.2.1", "fe80::1"])
    return config


def test_one_lan_gets_host_gw_the_sites_dns_and_no_service_range(config):
    delegate, net_conf, flags = config(NEAR)
    assert net_conf == {"Network": "10.244.0.0/16", "Backend": {"Type": "host-gw"}}
    assert delegate["dns"] == {"nameservers": ["192.0.2.1"], "search": []}
    assert [each["value"]["Settings"] for each in delegate["policies"]] == [
        {"Exceptions": ["10.244.0.0/16"]},
        {"DestinationPrefix": "192.0.2.10/32", "NeedEncap": True},
    ]
    assert "--node-name=Till_1" in flags
    assert not [flag for flag in flags if flag.startswith(("--kube", "--iface"))]


@pytest.mark.parametrize(
    ("entries", "flags"),
    [
        (NEAR + FAR, []),
        (NEAR.replace("}", ", vtepMAC: 00-15-5D-00-00-01}", 1), []),
        (NEAR, ["--vni=4097"]),
        (NEAR, ["--backend=vxlan"]),
    ],
)
def test_otherwise_it_is_vxlan(config, entries, flags):
    assert config(entries, *flags)[1]["Backend"]["Type"] == "vxlan"


@pytest.mark.parametrize(
    ("entries", "flags", "named"),
    [
        (FAR, [], "has this box's address or name"),
        (NEAR, ["--node-name=till"], "does not list 'till'"),
        (NEAR.replace("10.244.2", "10.9.2"), [], "lacks 10.9.2.0/24, the podCIDR of office"),
        (NEAR + FAR.replace("198.51.100", "10.244.9"), [], "holds 10.244.9.7"),
        (NEAR, ["--os=linux", "--node-name=office"], "pass --backend"),
        (NEAR, ["--kubeconfig=config"], "choose one lease store"),
        (NEAR, ["--preset=k3s"], "takes its leases from Kubernetes"),
        (NEAR, ["--preset=edge", "--nodes-file="], "needs --nodes-file"),
    ],
)
def test_what_cannot_be_learned_is_asked_for(config, entries, flags, named):
    assert named in config(entries, *flags)
