"""The flags by which status, doctor and ipam find this node's settings."""

import argparse
import logging
from typing import TYPE_CHECKING

from flannel.cli.commands import add_json, add_subnet_file

if TYPE_CHECKING:
    from flannel.tools.survey.node import NodeSurvey

_STORES = {
    "kubeconfig-file": ("PATH", "leases are in Kubernetes"),
    "nodes-file": ("PATH", "leases are in this list of nodes"),
    "etcd-endpoints": ("URLS", "leases are in etcd"),
}
_OTHERS = {
    "node-name": ("NAME", "this node's name in the store"),
    "net-config-path": ("PATH", "net-conf.json"),
}
_ABOUT = """\
Those of our flanneld are found in its status, and need no repeating. Give these beside Go's, or
when ours is in a container. Any other is read from the environment, as FLANNELD_ETCD_PASSWORD."""


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_json(parser)
    add_subnet_file(parser)
    where = "the runtime's CNI config directory (default: the distribution's)"
    parser.add_argument("--conf-dir", metavar="PATH", help=where)
    parser.add_argument("--ipam-dir", metavar="PATH", help="default: the CNI config's ipam.dataDir")


def add_daemon_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("flanneld's flags", _ABOUT)
    stores = group.add_mutually_exclusive_group()
    for name, (value, text) in (_STORES | _OTHERS).items():
        spellings = [f"--{name}"]
        if name == "kubeconfig-file":
            spellings.append("--kubeconfig")
        (stores if name in _STORES else group).add_argument(*spellings, metavar=value, help=text)


def node(options: argparse.Namespace) -> "NodeSurvey":
    from flannel.tools.survey.node import NodeSurvey

    # The daemon's parts would log what the command is about to report.
    logging.getLogger("flannel").addHandler(logging.NullHandler())
    names = (*_STORES, *_OTHERS, "ipam-dir")
    given = {name: getattr(options, name.replace("-", "_"), None) for name in names}
    return NodeSurvey(
        options.subnet_file,
        options.client,
        {name: value for name, value in given.items() if value},
        conf_dir=options.conf_dir,
        bin_dir=getattr(options, "bin_dir", None),
    )
