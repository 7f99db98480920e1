"""pyflannel status."""

import argparse
import json
import os
from ipaddress import ip_address

from flannel.cli.commands import Commands, surveying, users_kubeconfig
from flannel.errors import FlannelError

_NODE_FLAGS = (
    "nodes_file",
    "etcd_endpoints",
    "node_name",
    "net_config_path",
    "conf_dir",
    "ipam_dir",
)


def register(commands: Commands) -> None:
    summary = "show this node's lease, peers and pods; exits with 1 unless flanneld is ready"
    examples = ("", "--json", "--kubeconfig-file=/etc/kubernetes/kubelet.conf")
    status = commands.add(
        "status", _status, summary, *examples, "--cluster", "--cluster 10.244.1.7"
    )
    surveying.add_flags(status)
    surveying.add_daemon_flags(status)
    about = "The kubeconfig is --kubeconfig, KUBECONFIG, ~/.kube/config or this node's flanneld's."
    cluster = status.add_argument_group("the whole cluster, from any machine", about)
    text = "a row for each node; exits with 1 if a node is unhealthy"
    cluster.add_argument("--cluster", action="store_true", help=text)
    text = "name the node and the pod that have this address"
    cluster.add_argument("address", nargs="?", type=ip_address, metavar="ADDRESS", help=text)


def _status(options: argparse.Namespace) -> int:
    if options.cluster:
        return _cluster_status(options)
    if options.address:
        raise FlannelError(f"to look for {options.address}, add --cluster")
    from flannel.cli.status_text import describe
    from flannel.tools import status

    node = surveying.node(options)
    report = status.report(node)
    print(json.dumps(report, indent=1) if options.json else "\n".join(describe(node, report)))
    return int(not report["ready"])


def _cluster_status(options: argparse.Namespace) -> int:
    from flannel.cli.cluster_text import describe
    from flannel.clients import kubeconfig
    from flannel.tools import cluster_status

    for name in _NODE_FLAGS:
        if getattr(options, name):
            flag = f"--{name.replace('_', '-')}"
            raise FlannelError(f"{flag} has no effect with --cluster, which asks Kubernetes")
    daemon = _daemon_flags(options.subnet_file)
    path, url = options.kubeconfig_file or users_kubeconfig(), None
    if not path:
        path, url = daemon.kubeconfig_file, daemon.kube_api_url
    if not path and not url and "KUBERNETES_SERVICE_HOST" not in os.environ:
        raise FlannelError("found no kubeconfig; pass --kubeconfig, or set KUBECONFIG")
    with kubeconfig.connect(path, url) as api:
        report = cluster_status.report(api, daemon.kube_annotation_prefix, options.address)
    print(json.dumps(report, indent=1) if options.json else "\n".join(describe(report)))
    return int(report["counts"]["unhealthy"] > 0)


def _daemon_flags(subnet_file: str) -> argparse.Namespace:
    """Those of this machine's flanneld, if it has one, and otherwise of the environment."""
    from flannel.daemon import flags
    from flannel.tools.survey import daemon

    try:
        return flags.from_status(daemon.read(subnet_file).flags)
    except ValueError as error:
        raise FlannelError(str(error)) from error
