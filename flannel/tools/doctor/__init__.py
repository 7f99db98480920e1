"""What `pyflannel doctor` checks. In each list a cause comes before what it can bring about."""

from cni import policy_gate
from cni.config import Prefix
from flannel.tools.doctor import cluster, local, plugins, policy, surroundings
from flannel.tools.doctor.backends import in_each_family, in_first_family
from flannel.tools.doctor.check import Check, run_all
from flannel.tools.findings import Finding
from flannel.tools.survey.node import NodeSurvey

_NETWORK = (
    Check("lease", cluster.lease, "this node has a subnet, and has published how to reach it"),
    Check("daemon", local.daemon, "flanneld is ready"),
    Check("interface", local.interface, "flanneld uses the interface that leads to other nodes"),
    Check(
        "linux-defaults",
        in_first_family(lambda backend: backend.linux_defaults()),
        "the VNI and the port suit Windows",
    ),
    Check("peer-backend", cluster.backends, "no peer has another backend"),
    Check("peer-vni", cluster.vnis, "no peer has another VNI"),
    Check("peer-cidr", cluster.cidrs, "every peer's subnet is its own, and inside the network"),
    Check("peer-lease", cluster.peer_leases, "every peer has published how to reach it"),
    Check(
        "device",
        in_each_family(lambda backend: backend.device()),
        "the VTEP or HNS network is as the lease says",
    ),
    Check("peer-entries", cluster.peer_entries, "the OS has a path to every usable peer"),
    Check("subnet-env", local.subnet_env, "subnet.env is up to date"),
)
_PODS = (
    Check("launcher", plugins.launchers, "the plugins that we installed are still ours"),
    Check("plugin-missing", plugins.missing, "every plugin that the CNI config needs is there"),
    Check("leaked-addresses", local.leaked_addresses, "no address has leaked"),
)
_ON_LINUX_DISK = (
    Check("loopback", plugins.loopback, "the loopback plugin is there"),
    Check("plugin-permissions", plugins.exposed, "not everyone can change the plugins"),
)
_KUBERNETES = (
    Check("config-map", surroundings.config_map, "the settings are the cluster's ConfigMap's"),
    Check("dns-address", surroundings.dns, "the CNI config has the cluster's DNS server"),
    Check("kube-proxy", surroundings.kube_proxy, "kube-proxy's port is open"),
    Check("network-policies", surroundings.network_policies, "the cluster has no NetworkPolicy"),
)


def examine(node: NodeSurvey, service_cidrs: list[Prefix]) -> list[Finding]:
    network = _on_windows() if node.client else _on_linux()
    return [
        *run_all(network, node),
        *plugins.config_findings(node, service_cidrs),
        *run_all(_PODS, node),
        *run_all(() if node.client else _ON_LINUX_DISK, node),
        *run_all(_KUBERNETES if node.flags.kube_subnet_mgr else (), node),
        *run_all(_with_policy(node), node),
    ]


def _with_policy(node: NodeSurvey) -> list[Check]:
    if not policy_gate.is_on(node.subnet_file):
        return []
    checks = [Check("policy-enforcer", policy.enforcer, "our enforcer runs, and no other")]
    if node.client:
        checks.append(Check("policy-dsr", policy.dsr, "Services use DSR, as NetworkPolicy needs"))
    return checks


def _on_linux() -> tuple[Check, ...]:
    from flannel.tools.doctor import linux
    from flannel.tools.doctor.hops import attachment, filters, packets, routing

    attached = ("subnet-clash", "bridge", "veth")
    routable = (
        *attached,
        "vxlan-clash",
        "lease",
        "interface",
        "device",
        "peer-entries",
        "forwarding",
    )
    return (
        Check("vxlan-clash", linux.rival_devices, "no other VXLAN device is in the way"),
        Check("subnet-clash", attachment.clashes, "no other link is in the pods' subnet"),
        *_NETWORK,
        Check("bridge", attachment.bridges, "the bridge is up, and is the pods' gateway"),
        Check("veth", attachment.veths, "each pod's veth is up and on the bridge", ("bridge",)),
        Check("pod", attachment.insides, "each pod has its address and routes", attached),
        Check("forwarding", linux.forwarding, "the kernel forwards"),
        Check("br-netfilter", linux.br_netfilter, "bridged packets pass through netfilter"),
        Check("route", routing.check, "the kernel routes pods' packets the right way", routable),
        Check("firewall", filters.check, "this host's rules let pod traffic through"),
        Check(
            "tunnel-senders",
            in_each_family(lambda backend: backend.tunnel_senders()),
            "the tunnel admits only nodes, and refused none",
        ),
        Check("masquerade", linux.masquerade, "the masquerade rules are in place"),
        Check("pod-rules", linux.pod_rules, "every pod has the NAT rules that it was given"),
        Check(
            "checksum-offload",
            in_each_family(lambda backend: backend.checksum_offload()),
            "the VTEP does not offload checksums",
        ),
        Check("packet", packets.check, "", (*routable, "pod", "route", "firewall", "masquerade")),
    )


def _on_windows() -> tuple[Check, ...]:
    from flannel.tools.doctor import windows

    return (
        Check("hns-version", windows.hns_version, "HNS is 9.2 or later"),
        *_NETWORK,
        Check(
            "forwarding",
            in_first_family(lambda backend: backend.windows_forwarding()),
            "the node's and the gateway's adapters forward",
        ),
        Check(
            "firewall",
            in_first_family(lambda backend: backend.windows_firewall()),
            "Windows Firewall admits UDP 4789",
        ),
        Check("lost-pods", windows.lost_pods, "no pod has lost its endpoint"),
        Check("pod-nat", windows.nat_exceptions, "every pod has the current NAT exceptions"),
    )
