"""The settings that the daemon leaves in its status document."""

import json

import pytest

from cni.config import Field
from flannel.cli import flanneld
from flannel.daemon import flags
from flannel.model import netconf, settings
from tests.support.hosts import DUAL_STACK, MIXED_NET_CONF


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize(
    "written",
    [
        MIXED_NET_CONF | DUAL_STACK,
        {"Network": "10.0.0.0/8", "Backend": {"Type": "vxlan", "MTU": 1400, "PSK": "s3cret"}},
        {"Network": "10.0.0.0/8", "Backend": {"Type": "host-gw", "DNSServerList": "10.0.0.2"}},
    ],
)
def test_the_net_conf_reads_back_the_same(written, windows):
    configs = netconf.parse(Field(written), windows=windows)
    shown = settings.net_conf(configs)
    assert netconf.parse(Field(shown), windows=windows) == configs
    assert "s3cret" not in json.dumps(shown)


def test_the_flags_read_back_the_same():
    given = flags.parse(["--iface=a", "--iface=b", "--public-ip=192.0.2.1", "--ip-masq"])
    restored = flags.from_status(json.loads(json.dumps(flags.for_status(given))))
    assert flags.options(restored) == flags.options(given)


@pytest.mark.parametrize(
    ("urls", "shown"),
    [
        ("https://me:s3@c/r,et@a:1,http://b:2", "https://a:1,http://b:2"),
        ("me:s3cret@a:1", "a:1"),
        ("https://a/?token=s3cret", "https://a/"),
    ],
)
def test_a_daemon_that_fails_leaves_absolute_paths_and_no_secret(
    tmp_path, monkeypatch, urls, shown
):
    monkeypatch.chdir(tmp_path)
    secrets = [f"--etcd-endpoints={urls}", f"--kube-api-url={urls}", "--etcd-password=s3cret"]
    given = flags.parse(["--subnet-file=subnet.env", "--etcd-keyfile=lone.key", *secrets])
    assert flanneld._serve(given, None) == 1
    document = (tmp_path / "subnet.status.json").read_text()
    held = json.loads(document)["settings"]["flags"]
    assert (held["etcd-keyfile"], held["etcd-endpoints"]) == (f"{tmp_path}/lone.key", shown)
    assert "s3" not in document.replace(str(tmp_path), "")
