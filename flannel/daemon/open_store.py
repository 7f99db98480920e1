"""The lease servers that flanneld's flags name. A process imports only the one that it uses."""

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flannel.stores.etcd import EtcdStore
    from flannel.stores.kubernetes import KubernetesStore


def kubernetes(given: argparse.Namespace) -> "KubernetesStore":
    from flannel.stores.kubernetes import KubernetesStore

    return KubernetesStore(
        given.kubeconfig_file,
        api_url=given.kube_api_url,
        annotation_prefix=given.kube_annotation_prefix,
        set_node_network_unavailable=given.set_node_network_unavailable,
    )


def etcd(given: argparse.Namespace) -> "EtcdStore":
    from flannel.stores.etcd import EtcdStore

    return EtcdStore(
        given.etcd_endpoints.replace(",", " ").split(),
        prefix=given.etcd_prefix,
        cafile=given.etcd_cafile,
        certfile=given.etcd_certfile,
        keyfile=given.etcd_keyfile,
        username=given.etcd_username,
        password=given.etcd_password,
        renew_margin_minutes=given.subnet_lease_renew_margin,
    )
