"""Leases in Kubernetes: a Node's podCIDRs, and upstream's annotations on it."""

import random
import re
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from ipaddress import ip_network
from typing import Any
from urllib.parse import quote

import httpx2
import msgspec

from cni.limits import MOST_ITEMS
from flannel.clients import http, kubeconfig
from flannel.clients.kubernetes_types import Condition, Event, Failure, Node, NodeList, Pod
from flannel.errors import FlannelError, SetupError
from flannel.inputs.reading import address_or_none
from flannel.model.lease import LARGEST_LEASE, Claim, Lease, Update
from flannel.stores.interface import Store

DEFAULT_PREFIX = "flannel.alpha.coreos.com"

_NODES = "/api/v1/nodes"
_PAGE_SIZE = 500
_WATCH_SECONDS = (300, 600)  # Spread, so that a cluster's nodes do not all dial together.
_GONE, _TOO_MANY_REQUESTS = 410, 429
_MOST_WAITS, _LONGEST_WAIT_SECONDS = 5, 10
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_READY = {"type": "NetworkUnavailable", "status": "False", "reason": "FlannelIsUp"}
# By family: the public IP, the backend's data, the preferred IP and the one to publish instead.
_KEYS = {
    4: ("public-ip", "backend-data", "node-public-ip", "public-ip-overwrite"),
    6: ("public-ipv6", "backend-v6-data", "node-public-ipv6", "public-ipv6-overwrite"),
}


class KubernetesStore(Store):
    """With no kubeconfig, it uses the pod's service account."""

    def __init__(
        self,
        kubeconfig_file: str | None = None,
        *,
        api_url: str | None = None,
        annotation_prefix: str = DEFAULT_PREFIX,
        set_node_network_unavailable: bool = True,
    ) -> None:
        self._prefix = _checked_prefix(annotation_prefix)
        self._keys = {v: [self._prefix + key for key in keys] for v, keys in _KEYS.items()}
        self._http = kubeconfig.connect(kubeconfig_file, api_url)
        self._announces = set_node_network_unavailable
        self._announced: set[str] = set()

    def node_of_pod(self, namespace: str, pod: str) -> str:
        path = f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(pod, safe='')}"
        with self._request(f"read the pod {namespace}/{pod}", "GET", path) as response:
            node = msgspec.json.decode(http.body(response), type=Pod).spec.node
        if not node:
            raise FlannelError(f"the pod {namespace}/{pod} is on no node")
        return node

    def watch(self) -> Iterator[Update]:
        leases, version = self._list()
        yield Update(leases, is_complete=True)
        while version:  # Once the server has forgotten it, only a new listing will do.
            began = time.monotonic()
            version = yield from self._changes_since(version)
            if version and time.monotonic() - began < min(1, http.QUIET_SECONDS):
                raise FlannelError("the API server ended the Node watch as soon as it began")

    def publish(self, node: str, lease: Lease) -> None:
        annotations: dict[str, str | None] = {
            f"{self._prefix}backend-type": lease.backend_type,
            f"{self._prefix}kube-subnet-manager": "true",
        }
        for version, (address_key, data_key, *_) in self._keys.items():
            claim = lease.claim(version)
            annotations[address_key] = str(claim.public_ip) if claim.public_ip else None
            annotations[data_key] = claim.backend_data or None
        self._patch(node, {"metadata": {"annotations": annotations}})

    def announce_ready(self, node: str) -> None:
        if self._announces and node not in self._announced:
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            times = {"lastHeartbeatTime": now, "lastTransitionTime": now}
            condition = {**_READY, **times, "message": "Flannel is running on this node"}
            self._patch(node, {"status": {"conditions": [condition]}})
            self._announced.add(node)

    def _list(self) -> tuple[dict[str, Lease], str]:
        found, query = [], {"limit": str(_PAGE_SIZE)}
        while True:
            with self._request("list Nodes", "GET", _NODES, params=query) as response:
                page = msgspec.json.decode(http.body(response), type=NodeList)
            found += [
                (node.metadata.created or "", node.metadata.name, self._observe(node))
                for node in page.items
            ]
            if len(found) > MOST_ITEMS:
                raise FlannelError(f"the cluster has more Nodes than the limit of {MOST_ITEMS:,}")
            if not page.metadata.next_page:
                found.sort(key=lambda each: each[0])
                return {name: lease for _, name, lease in found}, page.metadata.version
            query["continue"] = page.metadata.next_page

    def _changes_since(self, version: str) -> Generator[Update, None, str]:
        """Returns the version to go on from, or nothing if there is none."""
        params = {"watch": True, "allowWatchBookmarks": True, "resourceVersion": version}
        params["timeoutSeconds"] = random.randint(*_WATCH_SECONDS)
        how = {"params": params, "timeout": http.watch_timeout(http.QUIET_SECONDS)}
        with self._request("watch Nodes", "GET", _NODES, allow=_GONE, **how) as response:
            if response.status_code == _GONE:
                return ""
            yield Update({})
            for line in http.watched_lines(response):
                event = msgspec.json.decode(line, type=Event)
                if event.type == "ERROR":
                    if (failure := msgspec.json.decode(event.object, type=Failure)).code == _GONE:
                        return ""
                    raise FlannelError(failure.message)
                node = msgspec.json.decode(event.object, type=Node)
                version = node.metadata.version
                if event.type == "DELETED":
                    self._announced.discard(node.metadata.name)
                    yield Update({node.metadata.name: None})
                elif event.type != "BOOKMARK":
                    yield Update({node.metadata.name: self._observe(node)})
        return version

    def _observe(self, node: Node) -> Lease:
        is_up = Condition(**_READY) in node.status.conditions
        (self._announced.add if is_up else self._announced.discard)(node.metadata.name)
        annotations, claims = node.metadata.annotations, {4: Claim(), 6: Claim()}
        is_managed = annotations.get(f"{self._prefix}kube-subnet-manager") == "true"
        for cidr in node.spec.cidrs or [node.spec.cidr]:
            with suppress(ValueError):
                subnet = ip_network(cidr, strict=False)
                claims[subnet.version] = Claim(subnet)
        listed = [each.address for each in node.status.addresses if each.type.endswith("IP")]
        for version, keys in self._keys.items():
            address, data, preferred, overwrite = (annotations.get(key, "") for key in keys)
            others = (address_or_none(a, version) for a in listed if a != address or not is_managed)
            claims[version] = Claim(
                claims[version].subnet,
                address_or_none(address, version) if is_managed else None,
                data[: LARGEST_LEASE + 1] if is_managed else "",  # Enough to be refused.
                address_or_none(preferred, version),
                address_or_none(overwrite, version),
                tuple(filter(None, others)),
            )
        backend_type = annotations.get(f"{self._prefix}backend-type", "") if is_managed else ""
        return Lease(claims[4], claims[6], backend_type[:LARGEST_LEASE])

    def _patch(self, node: str, document: dict[str, Any]) -> None:
        # Upstream's RBAC allows patching only the status, and that also takes annotations.
        path = f"{_NODES}/{quote(node, safe='')}/status"
        headers = {"Content-Type": "application/strategic-merge-patch+json"}
        purpose = f"update Node {node}"
        with self._request(purpose, "PATCH", path, json=document, headers=headers) as response:
            http.body(response)

    @contextmanager
    def _request(
        self, purpose: str, method: str, path: str, allow: int = 0, **options: Any
    ) -> Iterator[httpx2.Response]:
        failed = f"cannot {purpose} at {self._http.base_url.netloc.decode()}"
        try:
            with closing(self._send(self._http.build_request(method, path, **options))) as response:
                if not response.is_success and response.status_code != allow:
                    raise FlannelError(f"{response.status_code} {_reason(response)}")
                yield response
        except (FlannelError, httpx2.HTTPError, *_UNREADABLE) as error:
            raise FlannelError(f"{failed}: {str(error) or type(error).__name__}") from error

    def _send(self, request: httpx2.Request) -> httpx2.Response:
        try:
            response = self._http.send(request, stream=True)
            for _ in range(_MOST_WAITS):  # Here, so that a listing keeps the pages that it has.
                asked = response.headers.get("Retry-After", "")
                is_busy = response.is_server_error and asked.isdecimal()
                if not is_busy and response.status_code != _TOO_MANY_REQUESTS:
                    break
                response.close()
                time.sleep(min(int(asked) if asked.isdecimal() else 1, _LONGEST_WAIT_SECONDS))
                response = self._http.send(request, stream=True)
        except (httpx2.LocalProtocolError, ValueError):
            # Not the error's own text, which can quote the token.
            raise FlannelError("the token is malformed") from None
        return response


def _checked_prefix(written: str) -> str:
    prefix = written if "/" in written else f"{written}/"
    prefix += "" if prefix.endswith(("/", "-")) else "-"
    if not re.fullmatch(r"([a-z0-9_-]+\.)+[a-z0-9_-]+/([a-z0-9_-]+-)?", prefix):
        raise SetupError(
            f"the annotation prefix {written!r} is not like example.com or example.com/stem"
        )
    return prefix


def _reason(response: httpx2.Response) -> str:
    with suppress(*_UNREADABLE):
        return msgspec.json.decode(http.body(response), type=Failure).message
    return response.reason_phrase
