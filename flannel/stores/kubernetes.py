"""Leases in Kubernetes: a Node's podCIDR, and upstream's annotations on it."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from ipaddress import IPv4Address, IPv4Network
from typing import Any
from urllib.parse import quote

import httpx2
import lightkube
import msgspec

from flannel.errors import FlannelError
from flannel.lease import Lease, Update

_PREFIX = "flannel.alpha.coreos.com/"
_NODES = "/api/v1/nodes"
_PAGE_SIZE = 500
_WATCH_SECONDS = 300
_READY = {"type": "NetworkUnavailable", "status": "False", "reason": "FlannelIsUp"}


# Only the fields that we use are decoded; most of a Node is its list of images.
class _Metadata(msgspec.Struct, rename={"version": "resourceVersion", "next_page": "continue"}):
    name: str = ""
    version: str = ""
    next_page: str = ""
    annotations: dict[str, str] = {}


class _Spec(msgspec.Struct, rename={"cidr": "podCIDR", "cidrs": "podCIDRs"}):
    cidr: str = ""
    cidrs: list[str] = []


class _Condition(msgspec.Struct):
    type: str = ""
    status: str = ""
    reason: str = ""


class _Status(msgspec.Struct):
    conditions: list[_Condition] = []


class _Node(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


class _NodeList(msgspec.Struct):
    metadata: _Metadata
    items: list[_Node]


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Failure(msgspec.Struct):
    message: str = ""


class KubernetesStore:
    is_read_only = False

    def __init__(self, http: httpx2.Client, node: str) -> None:
        self._http, self._node = http, node
        self._is_announced = False

    def watch(self) -> Iterator[Update]:
        leases, version = self._list()
        yield Update(leases, is_complete=True)
        yield from self._changes_since(version)

    def publish(self, lease: Lease) -> None:
        annotations = {
            f"{_PREFIX}backend-data": lease.backend_data,
            f"{_PREFIX}backend-type": lease.backend_type,
            f"{_PREFIX}kube-subnet-manager": "true",
            f"{_PREFIX}public-ip": str(lease.public_ip),
        }
        self._patch({"metadata": {"annotations": annotations}})

    def announce_ready(self) -> None:
        if not self._is_announced:
            now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
            times = {"lastHeartbeatTime": now, "lastTransitionTime": now}
            condition = {**_READY, **times, "message": "Flannel is running on this node"}
            self._patch({"status": {"conditions": [condition]}})
            self._is_announced = True

    def _list(self) -> tuple[dict[str, Lease], str]:
        leases, query = {}, {"limit": str(_PAGE_SIZE)}
        while True:
            with self._request("list Nodes", "GET", _NODES, params=query) as response:
                page = msgspec.json.decode(response.read(), type=_NodeList)
            leases.update({node.metadata.name: self._observe(node) for node in page.items})
            if not page.metadata.next_page:
                return leases, page.metadata.version
            query["continue"] = page.metadata.next_page

    def _changes_since(self, version: str) -> Iterator[Update]:
        query = {"watch": True, "allowWatchBookmarks": True, "timeoutSeconds": _WATCH_SECONDS}
        timeout = httpx2.Timeout(self._http.timeout.connect, read=_WATCH_SECONDS + 30)
        while True:
            started, params = time.monotonic(), {**query, "resourceVersion": version}
            with self._request(
                "watch Nodes", "GET", _NODES, params=params, timeout=timeout
            ) as body:
                yield Update({})  # The watch works.
                for line in _lines(body.iter_bytes()):
                    event = msgspec.json.decode(line, type=_Event)
                    if event.type == "ERROR":  # As when `version` has expired: list again.
                        raise FlannelError(msgspec.json.decode(event.object, type=_Failure).message)
                    node = msgspec.json.decode(event.object, type=_Node)
                    version = node.metadata.version
                    if event.type != "BOOKMARK":
                        lease = None if event.type == "DELETED" else self._observe(node)
                        yield Update({node.metadata.name: lease})
            if time.monotonic() - started < 1:  # Dialling again at once would spin.
                raise FlannelError("the API server ended the Node watch as soon as it began")

    def _observe(self, node: _Node) -> Lease:
        if node.metadata.name == self._node:
            self._is_announced = _Condition(**_READY) in node.status.conditions
        return _lease_of(node)

    def _patch(self, document: dict[str, Any]) -> None:
        # Upstream's RBAC allows patching only the status, and that also takes annotations.
        path = f"{_NODES}/{quote(self._node, safe='')}/status"
        headers = {"Content-Type": "application/strategic-merge-patch+json"}
        purpose = f"update Node {self._node}"
        with self._request(purpose, "PATCH", path, json=document, headers=headers) as response:
            response.read()

    @contextmanager
    def _request(
        self, purpose: str, method: str, path: str, **options: Any
    ) -> Iterator[httpx2.Response]:
        failed = f"cannot {purpose} at {self._http.base_url.netloc.decode()}"
        try:
            with closing(self._send(self._http.build_request(method, path, **options))) as response:
                if not response.is_success:
                    raise FlannelError(f"{response.status_code} {_reason(response)}")
                yield response
        except (FlannelError, httpx2.HTTPError, msgspec.DecodeError) as error:
            raise FlannelError(f"{failed}: {str(error) or type(error).__name__}") from error

    def _send(self, request: httpx2.Request) -> httpx2.Response:
        try:
            return self._http.send(request, stream=True)
        except lightkube.ConfigError as error:
            raise FlannelError(str(error)) from error
        except (httpx2.LocalProtocolError, ValueError, KeyError, TypeError):
            # Not the error's own text, which can quote the token.
            raise FlannelError("the token, or the exec plugin's output, is malformed") from None


def _lease_of(node: _Node) -> Lease:
    cidrs = [cidr for cidr in node.spec.cidrs or [node.spec.cidr] if ":" not in cidr]
    subnet = public_ip = None
    with suppress(ValueError, IndexError):
        subnet = IPv4Network(cidrs[0], strict=False)
    annotations = node.metadata.annotations
    if annotations.get(f"{_PREFIX}kube-subnet-manager") != "true":
        return Lease(subnet)
    with suppress(ValueError):
        public_ip = IPv4Address(annotations.get(f"{_PREFIX}public-ip", ""))
    backend_type = annotations.get(f"{_PREFIX}backend-type", "")
    return Lease(subnet, public_ip, backend_type, annotations.get(f"{_PREFIX}backend-data", ""))


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Split at LF alone: httpx's iter_lines also splits at characters that JSON may hold."""
    partial = b""
    for chunk in chunks:
        *lines, partial = (partial + chunk).split(b"\n")
        yield from filter(None, lines)


def _reason(response: httpx2.Response) -> str:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(response.read(), type=_Failure).message
    return response.reason_phrase
