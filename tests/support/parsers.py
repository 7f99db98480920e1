"""Each parser of ours as a function of bytes, with samples. It may refuse; it may not crash."""

import io
import json
import struct
import tempfile
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_network
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import cni
import hns
from cni import subnet_env, text
from cni.config import Field
from cni.errors import CniError
from cni.resident import launcher
from flannel.errors import FlannelError
from flannel.inputs.reading import parse_yaml
from flannel.model import netconf
from flannel.model.lease import Claim, Lease
from flannel.model.peers import peer_of
from flannel.stores import etcd_format, file, pool
from hns.errors import check
from hns.testing.dll import loader
from tests.simulator.model import Hns
from tests.support.calls import SUBNET_ENV, encode, environment, policies, reservations, v2
from tests.support.windows_node import OVERLAY, peer
from vxlan import links, netlink, routes

PLUGINS = ("flannel", "host-local", "win-overlay", "win-bridge", "sdnoverlay", "sdnbridge")
GUID = "abcdef01-2345-4678-9abc-000000000001"
VTEP = {"VNI": 4096, "VtepMAC": "02:00:00:00:00:01"}


def plugin_input(data):
    """An ADD that fails leaves nothing, and nor does the DEL after one that works.

    It runs on the simulator with no CNI_PATH, and every path is replaced with a temporary one.
    """
    try:
        config = Field(text.parse_json(data, ""))
        plugin, ipam = config["type"].text(), config["ipam"].replaced({"resolvConf": None})
    except CniError:
        return
    if plugin not in PLUGINS:
        return
    sim = Hns()
    sim.add_network("net", "L2Bridge" if b"bridge" in data else "Overlay")
    client, namespace = hns.Client(loader(sim)), sim.add_namespace()
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "env").write_text(SUBNET_ENV)
        ipam = Field(ipam).replaced({"dataDir": f"{directory}/ipam"})
        paths = {"dataDir": f"{directory}/saved", "subnetFile": f"{directory}/env", "ipam": ipam}
        stdin = encode(config.replaced(paths))

        def call(command):
            reply = cni.run(plugin, environment(command, netns=namespace), stdin, hns_client=client)
            assert b"Traceback" not in reply.stderr, reply.stderr.decode()
            return reply

        if call("ADD").exit_code == 0:
            call("CHECK")
            assert (reply := call("DEL")).exit_code == 0, reply
        assert not sim.all("Endpoint")
        assert not any(map(reservations, Path(directory).glob("ipam/*")))
        call("STATUS")
        call("GC")


def subnet_file(data):
    with suppress(CniError):
        subnet_env.parse(text.decode(data, ""))


def net_conf(data):
    for windows in (False, True):
        with suppress(CniError, FlannelError):
            document = Field(text.parse_json(data, ""))
            for config in netconf.parse(document, windows=windows):
                assert config.pod_mtu(9000) > 0
                subnets = pool.parse(document, config.network)
                assert subnets.offers(subnets.choose([], None))


def node_list(data):
    with suppress(CniError, FlannelError):
        parse_yaml(text.decode(data, ""))  # With types, as a kubeconfig is read.
    with suppress(CniError, FlannelError):
        for lease in file.parse(text.decode(data, ""), "", OVERLAY).values():
            peer_of(lease, OVERLAY)


def backend_data(data):
    claim = Claim(*peer(2)[:2], data.decode(errors="replace"))
    with suppress(FlannelError):
        found = peer_of(Lease(claim, backend_type="vxlan"), OVERLAY)
        assert found is None or len(found.mac) == 6


def etcd_value(data):
    name, _, value = data.rpartition(b"\n")
    lease = etcd_format.parse(name.decode(errors="replace") or "10.244.2.0-24", value)
    etcd_format.render(lease)
    for config in (OVERLAY, replace(OVERLAY, network=ip_network("fd00::/56"))):
        with suppress(FlannelError):
            peer_of(lease, config)


def hns_document(data):
    """The same reply to every call, and then everything that callers read from it."""
    reply, client = data.decode(errors="replace"), hns.Client()
    client._native.call, client._native.close = (lambda *_: reply), (lambda *_: None)
    kinds = (client.network, client.endpoint, client.namespace, client.load_balancer)
    for read in (
        lambda: check("Hcn", -1, reply),
        lambda: client.version().supports("DSR"),
        lambda: [each.as_endpoint() for each in client.endpoint_summaries()],
        lambda: client.v1.create_endpoint(hns.Endpoint(network_id=UUID(GUID))),
        client.networks,
        *(lambda get=get: _read_all(get(UUID(GUID))) for get in kinds),
    ):
        with suppress(hns.HnsError):
            read()


def _read_all(found):
    for name in ("provider_address", "router_mac", "gateway", "vni", "is_remote", "endpoint_ids"):
        if hasattr(type(found), name):
            getattr(found, name)
    for subnet in getattr(found, "subnets", []):
        _read_all(subnet)
    json.dumps(found.to_json())


def netlink_reply(data):
    with suppress(OSError):
        for count, (_, kind, flags, body) in enumerate(netlink._messages(data)):
            assert count <= len(data), "it does not move on"
            row = body.ljust(16, b"\0")  # The kernel always sends a row's fixed part.
            netlink._failure(netlink.Message(kind, 0, b"", "fuzz"), flags, row)
            routes.parse_route(row)
            routes.parse_neighbour(row)
            links._parse_link(row)


def server_frame(data):
    with suppress(OSError):
        fields = launcher.receive(SimpleNamespace(recv=io.BytesIO(data).read))
        assert data.startswith(launcher.pack(*fields))


def _plugin_samples():
    routes = [{"dst": "0.0.0.0/0", "gw": "10.244.1.1", "mtu": 1400}]
    span = {"subnet": "10.244.1.0/24", "rangeStart": "10.244.1.9", "gateway": "10.244.1.1"}
    dns = {"nameservers": ["10.96.0.10"], "search": ["svc"], "domain": "d", "options": ["ndots:5"]}
    given = policies(
        {"Type": "OutBoundNAT", "ExceptionList": ["10.96.0.0/12"], "MaxPortPoolUsage": 9},
        v2("SDNRoute", DestinationPrefix="10.96.0.0/12", NeedEncap=True, NextHop="10.244.1.1"),
        {"Type": "PA", "PA": "192.0.2.1"},
        {"Type": "NAT", "Protocol": "udp", "InternalPort": 53, "ExternalPort": 53},
        {"Type": "ACL", "Action": "Block", "Direction": "In", "Protocol": 6, "LocalPort": 22},
    )
    mapping = {"hostPort": 8080, "containerPort": 80, "protocol": "tcp", "hostIP": "192.0.2.1"}
    shared = {
        "cniVersion": "1.1.0",
        "name": "net",
        "ipam": {"type": "host-local", "ranges": [[span]], "routes": routes},
        "runtimeConfig": {"portMappings": [mapping], "ips": ["10.244.1.20"]},
        "prevResult": {"ips": [{"address": "10.244.1.20/24", "interface": 0}], "routes": routes},
        "cni.dev/valid-attachments": [{"containerID": "pod2", "ifname": "eth0"}],
    }
    win = {"dns": dns, "policies": given, "ipMasq": True, "loopbackDSR": True, "apiVersion": 2}
    flags = {"forceBridgeGateway": True, "gatewayFromAdditionalRoutes": True}
    sdn = {"AdditionalArgs": given, "optionalFlags": flags, "additionalRoutes": routes}
    own = {
        "flannel": {"delegate": win | {"type": "win-overlay"}, "ipam": {}},
        "win-overlay": win | {"endpointMacPrefix": "0E-2A"},
        "win-bridge": win | {"ipMasqNetwork": "10.244.0.0/16"},
    }
    return [shared | own.get(name, sdn) | {"type": name} for name in PLUGINS]


def _hns_samples():
    sim = Hns()
    network = sim.add_network("net", "Overlay")
    network["Ipams"][0]["Subnets"][0]["Policies"] = [v2("VSID", IsolationId=4096)]
    summary = {"ID": GUID, "IPAddress": "10.244.1.2", "DNSSuffix": "a,b", "SharedContainers": ["c"]}
    return [
        network,
        sim.add_endpoint("pod", network, "10.244.1.2", Flags=1, Dns={"Search": ["svc"]}),
        {"ID": GUID, "Resources": [{"Type": "Endpoint", "Data": {"Id": GUID}}]},
        {"Success": True, "Output": [summary]},
        {"Success": True, "Output": {"Major": 13, "Minor": 3}},
        {"Success": False, "Error": "no", "ErrorCode": 0x80070490},
        [GUID],
    ]


def _netlink_samples():
    fields = netlink.u32_attribute(4, 1500) + netlink.text_attribute(3, "eth0")
    bodies = (bytes(12) + fields, bytes(16) + fields, struct.pack("=i16x", -17) + fields)
    return [struct.pack("=IHHII", 16 + len(body), 2, 0x200, 1, 0) + body for body in bodies]


_POOL = {"Network": "10.244.0.0/16", "SubnetLen": 24, "SubnetMin": "10.244.1.0"}
_IPV6 = {"EnableIPv6": True, "IPv6Network": "fd00::/56", "IPv6SubnetMax": "fd00:0:0:9::"}
_LEASE = {"PublicIP": "192.0.2.2", "BackendType": "vxlan", "BackendData": VTEP}
SAMPLES = {
    plugin_input: _plugin_samples(),
    subnet_file: [
        SUBNET_ENV.encode(),
        b"export FLANNEL_IPV6_NETWORK='fd00::/56,fd01::/56' # c\nFLANNEL_IPV6_SUBNET=fd00::1/64\n",
    ],
    net_conf: [
        _POOL | _IPV6 | {"Backend": {"Type": "vxlan", "VNI": 4096, "Port": 4789, "MTU": 1500}},
        _POOL | {"Backend": {"Type": "host-gw", "Name": "cbr0", "DNSServerList": "10.96.0.10"}},
    ],
    node_list: [
        b"nodes:\n- name: a\n  podCIDR: 10.244.1.0/24\n  publicIP: 192.0.2.1\n"
        b"  vtepMAC: 0200.0000.0001\n",
        b"a: &a {b: !!int 1:2, c: [!!bool no, !!timestamp 2001-01-01, .5]}\nnodes: [{<<: *a}]\n",
    ],
    backend_data: [VTEP, {"VtepMAC": "0200.0000.0001"}],
    etcd_value: [
        _LEASE | {"PublicIPv6": "fd00::9", "BackendV6Data": VTEP},
        b"10.244.2.0-24&fd00:0:0:2::-64\n" + encode(_LEASE),
    ],
    hns_document: _hns_samples(),
    netlink_reply: _netlink_samples(),
    server_frame: [launcher.pack(b"build", b"flannel", b"{}", b"CNI_COMMAND", b"ADD")],
}
