"""One look at the lease store that flanneld's flags name. Nothing is written."""

import argparse
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from flannel.clients import kubeconfig
from flannel.clients.kubernetes_types import NODES
from flannel.daemon import open_store
from flannel.inputs.host_process import in_sandbox
from flannel.model.lease import Lease, published_mac
from flannel.model.netconf import NetConf
from flannel.stores import file

progress = logging.getLogger("pyflannel.progress")  # Python shows it on standard error.

CHOICES = "--kubeconfig-file, --nodes-file or --etcd-endpoints"

HYPER_V_MAC = bytes.fromhex("00155d")  # HNS's MACs start so, and no Linux VTEP's does.
_PATIENT_SECONDS = 3


def chosen(flags: Mapping[str, Any], overrides: Mapping[str, str]) -> dict[str, Any]:
    """The flags, with a store among the overrides in place of their own."""
    if overrides.keys() & {"kubeconfig-file", "nodes-file", "etcd-endpoints"}:
        flags = {**flags, "kube-subnet-mgr": "kubeconfig-file" in overrides, "nodes-file": ""}
    return {**flags, **overrides}


def is_named(named: Mapping[str, Any], given: argparse.Namespace) -> bool:
    """etcd is flanneld's default, which is no reason to dial it on a node that is unknown."""
    return (
        not is_etcd(given) or "etcd-endpoints" in named or "FLANNELD_ETCD_ENDPOINTS" in os.environ
    )


def is_etcd(given: argparse.Namespace) -> bool:
    return not (given.kube_subnet_mgr or given.nodes_file)


def etcd_net_conf(given: argparse.Namespace) -> dict[str, Any]:
    with _noted_if_slow():
        return open_store.etcd(given).net_conf()


def leases(given: argparse.Namespace, config: Callable[[], NetConf]) -> dict[str, Lease]:
    """Oldest first."""
    if given.nodes_file:
        return file.load(in_sandbox(given.nodes_file), config())
    store = open_store.kubernetes(given) if given.kube_subnet_mgr else open_store.etcd(given)
    with _noted_if_slow():
        return {name: lease for name, lease in next(store.watch()).leases.items() if lease}


def windows_nodes(given: argparse.Namespace, known: Mapping[str, Lease]) -> set[str]:
    macs = {name: published_mac(lease.ipv4) or b"" for name, lease in known.items()}
    found = {name for name, mac in macs.items() if mac.startswith(HYPER_V_MAC)}
    return found | _labelled_windows(given) if given.kube_subnet_mgr else found


@contextmanager
def _noted_if_slow() -> Iterator[None]:
    timer = threading.Timer(_PATIENT_SECONDS, progress.warning, ["waiting for the lease store"])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _labelled_windows(given: argparse.Namespace) -> set[str]:
    """These count even if their flanneld has refused to start, and so has published nothing."""
    with kubeconfig.connect(given.kubeconfig_file, given.kube_api_url) as api:
        return {node.metadata.name for node in api.list(NODES, "kubernetes.io/os=windows")}
