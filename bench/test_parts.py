"""The pure parts of both hot paths."""

import itertools
from ipaddress import ip_interface, ip_network

import pytest

import hns
from bench.clusters import peers
from cni import plugins, request, text
from cni.attach import windows_plan
from cni.config import Field
from cni.result import IpConfig, Result
from flannel.backends.windows.network import described
from flannel.model.lease import Lease, claim_for
from flannel.model.netconf.vxlan import Vxlan
from flannel.model.peers import PeerTable
from tests.support.calls import encode, environment, in_process, policies, v2
from vxlan.peers import changes, entries_of

OVERLAY = {
    "cniVersion": "1.0.0",
    "name": "flannel.4096",
    "type": "win-overlay",
    "policies": policies(
        v2("OutBoundNAT", Exceptions=["10.244.0.0/16", "10.96.0.0/12"]),
        v2("SDNRoute", DestinationPrefix="10.96.0.0/12", NeedEncap=True),
    ),
    "runtimeConfig": {"portMappings": [{"hostPort": 8080, "containerPort": 80}]},
}
CONFIG = Vxlan(ip_network("10.0.0.0/8"), "flannel.4096", 4096, 4789)


def parsed(stdin):
    call = request.parse(environment("ADD"), Field(text.parse_json(stdin, "")), [], None)
    return call, plugins.built_in("win-overlay").read_config(call)


def test_config_parsing(benchmark):
    assert len(benchmark(parsed, encode(OVERLAY))[1].nat.exceptions) == 2


def test_policy_building(benchmark):
    call, endpoint = parsed(encode(OVERLAY))
    network = described("flannel.4096", "Overlay", ip_network("10.244.1.0/24"), "Ethernet")
    addresses = Result(ips=[IpConfig(ip_interface("10.244.1.2/24"))])

    def build():
        return hns.Endpoint.to_json(windows_plan.make(call, "pod", endpoint, network, addresses))

    assert len(benchmark(build)["Policies"]) == 3


@pytest.mark.parametrize("in_use", [10, 250, 2500])
def test_ipam(benchmark, tmp_path, in_use):
    subnet, numbers = ip_network("10.244.0.0/16"), itertools.count()
    (tmp_path / "net").mkdir()
    for number in range(in_use):
        (tmp_path / "net" / str(subnet[-2 - number])).write_text(f"{number:064x}\r\neth0")
    config = {"name": "net", "ipam": {"subnet": str(subnet), "dataDir": str(tmp_path)}}

    def add():
        return in_process("host-local", environment("ADD", f"pod{next(numbers)}"), config)

    assert benchmark.pedantic(add, rounds=10).address().startswith("10.244.0.")


@pytest.mark.parametrize("count", [500, 5000, 50000])
def test_lease_diff(benchmark, count):
    """From leases to netlink messages, for a VTEP that lacks one peer."""
    own, *others = peers(count + 1)
    leases = {str(p.subnet): Lease(claim_for(p, CONFIG), backend_type="vxlan") for p in others}

    def diff(held):
        (table := PeerTable(CONFIG)).update(leases)
        return list(changes(1, held, table.peers(own, own.public_ip), 4))

    assert (
        len(benchmark.pedantic(diff, setup=lambda: ([entries_of(others[1:])], {}), rounds=3)) == 3
    )
