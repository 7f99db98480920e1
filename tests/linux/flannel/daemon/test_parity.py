"""Each store and backend, on three nodes, against what Go's flanneld was recorded leaving."""

import itertools
import json
import re

import pytest

from tests.support.calls import stock_conflist
from tests.support.hosts import DUAL_STACK, MIXED_NET_CONF, source_seen
from tests.support.kubernetes import PREFIX
from tests.support.tools import CORPUS, eventually

VXLAN, HOST_GW = MIXED_NET_CONF["Backend"], {"Type": "host-gw"}
IPV6_ONLY = DUAL_STACK | {"EnableIPv4": False, "Network": None}
CASES = {
    "kube-vxlan": {"Backend": VXLAN},
    "kube-vxlan-directrouting": {"Backend": VXLAN | {"DirectRouting": True}},
    "kube-vxlan-dualstack": {"Backend": VXLAN, **DUAL_STACK},
    "kube-host-gw": {"Backend": HOST_GW},
    "kube-host-gw-dualstack": {"Backend": HOST_GW, **DUAL_STACK},
    "etcd-vxlan": {"Backend": VXLAN},
    "etcd-vxlan-dualstack": {"Backend": VXLAN, **DUAL_STACK},
    "etcd-host-gw": {"Backend": HOST_GW},
}
UNRECORDED = {
    "kube-vxlan-ipv6": {"Backend": VXLAN, **IPV6_ONLY},
    "etcd-host-gw-ipv6": {"Backend": HOST_GW, **IPV6_ONLY},
    "kube-vxlan-gbp-learning-mtu": {
        "Backend": VXLAN | {"GBP": True, "Learning": True, "MTU": 1400}
    },
}
MAC = re.compile(r"([0-9a-f]{2}:){5}[0-9a-f]{2}")


def recorded(case, name):
    text = (CORPUS / "recorded/linux" / case / name).read_text()
    return json.loads(text) if name.endswith(".json") else text


def subnets_of(case, number, families):
    """etcd's are chosen at random, so the recorded ones are offered as each node's previous."""
    if case.startswith("etcd") and case in CASES and CORPUS:
        keys = (
            k["key"]
            for k in recorded(case, "etcd-keys.json")
            if f'"192.0.2.1{number}"' in k["value"]
        )
        return next(keys).rpartition("/")[2].replace("-", "/").split("&")
    return [
        {4: f"10.244.{number}.0/24", 6: f"fd00:10:244:{number}::/64"}[each] for each in families
    ]


def kernel_state(links, addresses, routes, neighbours, fdb):
    def ours(name):
        return name.startswith(("flannel", "cni0"))

    def without(row, *keys):
        return {key: value for key, value in row.items() if key not in keys}

    return {
        "links": {
            link["ifname"]: (link["mtu"], "UP" in link["flags"], link["linkinfo"]["info_data"])
            for link in links
            if link["ifname"].startswith("flannel")
        },
        "addresses": {
            (link["ifname"], each["local"], each["prefixlen"])
            for link in addresses
            for each in link["addr_info"]
            if ours(link["ifname"]) and each["scope"] == "global"
        },
        "routes": sorted(
            json.dumps(
                without(route, "flags") | {"onlink": "onlink" in route["flags"]}, sort_keys=True
            )
            for route in routes
            if route["dst"].startswith(("10.244", "fd00"))
        ),
        "neighbours": sorted(map(json.dumps, neighbours)),
        "fdb": sorted(json.dumps(each) for each in fdb if "dst" in each),
    }


def with_names_for_macs(document, leases):
    """A MAC is random, so it is replaced by its place among the published ones."""
    text = json.dumps(document, sort_keys=True, default=sorted)
    for place, mac in enumerate(
        match[0] for match in MAC.finditer(json.dumps(leases, sort_keys=True))
    ):
        text = text.replace(mac, f"MAC {place}")
    named = json.loads(text)
    named["kernel"] = {
        k: sorted(v) if isinstance(v, list) else v for k, v in named["kernel"].items()
    }
    return named


def upstreams(case):
    files = (
        recorded(case, f"{name}.json")
        for name in ("link", "addr", "route4", "route6", "neigh", "fdb")
    )
    links, addresses, routes4, routes6, neighbours, fdb = files
    if case.startswith("kube"):
        listed = (node["metadata"] for node in recorded(case, "nodes.json"))
        leases = {
            n["name"]: {k: v for k, v in n["annotations"].items() if PREFIX in k} for n in listed
        }
    else:
        keys = recorded(case, "etcd-keys.json")
        leases = {each["key"].rpartition("/")[2]: each["value"] for each in keys if each["lease"]}
    # Our routes to peers have a protocol number, by which we know them.
    routes = [r | {"protocol": "102"} if "gateway" in r else r for r in routes4 + routes6]
    kernel = kernel_state(links, addresses, routes, neighbours, fdb)
    env = recorded(case, "subnet.env")
    if "vxlan-dualstack" in case:  # Go's figure is 20 bytes more than its own IPv6 VTEP takes.
        env = env.replace("FLANNEL_MTU=1450", "FLANNEL_MTU=1430")
    state = {"kernel": kernel, "leases": leases, "subnet.env": env}
    return with_names_for_macs(state, leases)


def observed(host, leases):
    fdb = json.loads(host.text("bridge -json fdb"))
    routes = host.ip("-4 route") + host.ip("-6 route")
    neighbours = json.loads(host.text("ip -json neigh show nud permanent"))
    kernel = kernel_state(host.ip("link"), host.ip("addr"), routes, neighbours, fdb)
    state = {"kernel": kernel, "leases": leases, "subnet.env": host.subnet_file.read_text()}
    return with_names_for_macs(state, leases)


@pytest.mark.parametrize("case", CASES | UNRECORDED)
def test_state_and_traffic(case, make_host, request):
    net_conf = {"Network": "10.244.0.0/16"} | (CASES | UNRECORDED)[case]
    families = [6] if "ipv6" in case else [4, 6] if "dualstack" in case else [4]
    store = request.getfixturevalue("cluster" if case.startswith("kube") else "etcd")
    hosts = [make_host(f"n{number}", 10 + number) for number in (1, 2, 3)]
    outside, daemons = make_host("outside", 100), []
    if "directrouting" in case:
        hosts[2].move_to_another_lan("198.51.100.13")
    for host in [*hosts, outside] if 6 in families else ():
        host.add_ipv6()
    if case.startswith("etcd"):
        store.configure(net_conf)
    for number, host in enumerate(hosts, 1):
        subnets = subnets_of(case, number, families)
        if case.startswith("kube"):
            store.add_node(host.name, *subnets[:1], cidrs=subnets)
            flags = ["--kube-subnet-mgr", f"--kubeconfig-file={store.kubeconfig}"]
        else:
            host.write_previous_lease(*subnets)
            flags = [store.flag]
        daemons.append(host.flanneld(*flags, "--ip-masq", net_conf=net_conf))
    for host, daemon in zip(hosts, daemons, strict=True):
        daemon.ready().until(lambda host=host: host.status()["peers"]["programmed"] == 2)
    pods = [host.pod("pod") for host in hosts]
    results = [
        host.cnitool("add", stock_conflist(), pod).ok()
        for host, pod in zip(hosts, pods, strict=True)
    ]

    for index, family in enumerate(families):
        for pod, result in zip(pods, results, strict=True):
            pod.address = result["ips"][index]["address"].split("/")[0]
        for client, server in itertools.permutations(pods, 2):
            eventually(lambda pair=(client, server): pair[0].pings(pair[1].address, 1280))
        check_nat(hosts[0], pods, outside, family, net_conf)
    if "gbp" in case:
        link = hosts[0].links()["flannel.4096"]
        data = link["linkinfo"]["info_data"]
        assert (link["mtu"], data["gbp"], data["learning"]) == (1350, True, True)
    assert [daemon.log().count("created") for daemon in daemons] == [
        len(families) * ("vxlan" in case)
    ] * 3
    if "directrouting" in case:
        assert [hosts[0].routes()[f"10.244.{n}.0/24"] for n in (2, 3)] == [
            "192.0.2.12",
            "10.244.3.0",
        ]
    if case in CASES and CORPUS:
        assert net_conf == recorded(case, "net-conf.json")
        is_kube = case.startswith("kube")
        leases = (
            {host.name: store.published(host.name) for host in hosts} if is_kube else store.leases()
        )
        assert observed(hosts[0], leases) == upstreams(case)


def check_nat(host, pods, outside, family, net_conf):
    """Upstream's rules, by what they do."""
    gateway, outside.address = (each.addresses_by_family[family] for each in (host, outside))
    outside.run(
        f"ip route add {net_conf['Network' if family == 4 else 'IPv6Network']} via {gateway}"
    )
    assert source_seen(pods[0], pods[1]) == pods[0].address
    assert source_seen(pods[0], outside) == gateway
    assert source_seen(outside, pods[0]) == outside.address
    host.run("sysctl -w net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.eth0.send_redirects=0")
    if family == 4 or net_conf["Backend"]["Type"] == "vxlan":  # IPv6 would redirect it elsewhere.
        assert source_seen(outside, pods[1]) != outside.address
