"""Kubernetes' API, for any kind of object. `kubeconfig.connect` makes the client."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, Self, TypeVar

import httpx2
import msgspec

from cni.limits import MOST_ITEMS, too_large
from flannel.clients import http, workers
from flannel.clients.follower import Changes
from flannel.clients.kubernetes_types import Event, Failure, Object, Page, Resource
from flannel.clients.retries import ListingPace
from flannel.errors import FlannelError

_O = TypeVar("_O", bound=Object)
_T = TypeVar("_T")

_PAGED = {"limit": "500"}
_WATCH_SECONDS = (300, 600)  # Spread, so that a cluster's nodes do not all reconnect together.
_GONE, _TOO_LARGE, _TOO_MANY_REQUESTS, _VERSION_UNKNOWN = 410, 413, 429, 504
_MOST_WAITS, _LONGEST_WAIT_SECONDS = 5, 10
_PART_BYTES = 1 << 18
_BETWEEN_ITEMS = b'},{"metadata":'
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class ApiError(FlannelError):
    """A request that failed. `status` is the server's HTTP status, or 0 if it did not refuse."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class KubernetesClient:
    """Gets, lists, watches and patches objects on one API server.

    Replies are limited in size, and decoded into the resource's struct. A busy server is asked
    again, a few times. Any other failure is a FlannelError, for the caller or a Follower to retry.
    """

    def __init__(self, session: httpx2.Client) -> None:
        self._http = session
        # By the resource's path: the newest version that a watch has seen, and its listings' pace.
        self._versions: dict[str, str] = {}
        self._paces: defaultdict[str, ListingPace] = defaultdict(ListingPace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def get(self, resource: Resource[_O], name: str) -> _O:
        purpose = f"read {resource.describe(name)}"
        with self._request(purpose, "GET", resource.path(name)) as response:
            return msgspec.json.decode(http.body(response), type=resource.struct)

    def list(self, resource: Resource[_O], labels: str = "", fields: str = "") -> Iterator[_O]:
        """The objects that match these selectors. Pages are fetched as they are needed."""
        selectors = {"labelSelector": labels, "fieldSelector": fields}
        for page in self._pages(resource, _PAGED | {k: v for k, v in selectors.items() if v}):
            yield from page.items

    def watch(
        self, resource: Resource[_O], convert: Callable[[_O], _T], *, from_cache: bool = True
    ) -> Iterator[Changes[_T]]:
        """A complete listing, oldest object first, and then changes, by `Metadata.key`.

        Only what `convert` makes of each object is kept. Empty changes say that the watch is
        alive. It ends when the server has forgotten our version: then only a new listing will do.
        A listing `from_cache` may be out of date, and may come as one reply, however large.
        """
        pace, seen = self._paces[resource.path()], self._versions.get(resource.path())
        pace.wait()
        # From the server's cache, which spares etcd and works without it. Never older than before.
        cached = {"resourceVersion": seen} if seen else _PAGED | {"resourceVersion": "0"}
        try:
            objects, version = self._listing(resource, convert, cached if from_cache else _PAGED)
        except ApiError as error:
            if error.status not in (_GONE, _TOO_LARGE, _VERSION_UNKNOWN):
                raise
            objects, version = self._listing(resource, convert, _PAGED)
        pace.note_listing()
        self._versions[resource.path()] = version
        yield Changes(objects, is_complete=True)
        while version:
            began = time.monotonic()
            try:
                version = yield from self._changes_since(version, resource, convert)
            except ApiError as error:
                if error.status == _GONE:
                    return
                raise
            if version and time.monotonic() - began < min(1, http.QUIET_SECONDS):
                raise ApiError(
                    f"the API server ended the {resource.kind} watch as soon as it began"
                )

    def patch(
        self, resource: Resource[_O], name: str, document: Mapping[str, Any], subresource: str = ""
    ) -> None:
        """Apply a strategic merge patch."""
        purpose, path = f"update {resource.kind} {name}", resource.path(name, subresource)
        headers = {"Content-Type": "application/strategic-merge-patch+json"}
        with self._request(purpose, "PATCH", path, json=document, headers=headers) as response:
            http.body(response)

    def _pages(self, resource: Resource[_O], query: dict[str, str]) -> Iterator[Page[_O]]:
        plural, count = f"{resource.kind}s", 0
        page_type = Page[resource.struct]  # type: ignore[name-defined]  # Known only at run time.
        while True:
            with self._request(f"list {plural}", "GET", resource.path(), params=query) as response:
                for page in _in_parts(response, page_type):
                    count += len(page.items)
                    if count > MOST_ITEMS:
                        limit = f"the limit of {MOST_ITEMS:,}"
                        raise ApiError(f"the cluster has more {plural} than {limit}")
                    yield page
            if not page.metadata.next_page:
                return
            query = {**query, "continue": page.metadata.next_page}
            query.pop("resourceVersion", None)  # The token has it.

    def _listing(
        self, resource: Resource[_O], convert: Callable[[_O], _T], query: dict[str, str]
    ) -> tuple[dict[str, _T], str]:
        """Every object, oldest first, and the version to watch from."""
        found, version = [], ""
        for page in self._pages(resource, query):
            version = page.metadata.version
            for each in page.items:
                found.append((each.metadata.created or "", each.metadata.key, convert(each)))
        found.sort(key=lambda each: each[0])
        return {key: converted for _, key, converted in found}, version

    def _changes_since(
        self, version: str, resource: Resource[_O], convert: Callable[[_O], _T]
    ) -> Generator[Changes[_T], None, str]:
        """Yield the changes of one watch request, and return the version to go on from."""
        params = {"watch": True, "allowWatchBookmarks": True, "resourceVersion": version}
        params["timeoutSeconds"] = random.randint(*_WATCH_SECONDS)
        how = {"params": params, "timeout": http.watch_timeout(http.QUIET_SECONDS)}
        with self._request(f"watch {resource.kind}s", "GET", resource.path(), **how) as response:
            yield Changes({})
            for line in http.watched_lines(response):
                event = msgspec.json.decode(line, type=Event)
                if event.type == "ERROR":
                    failure = msgspec.json.decode(event.object, type=Failure)
                    raise ApiError(failure.message, failure.code)
                changed = msgspec.json.decode(event.object, type=resource.struct)
                version = self._versions[resource.path()] = changed.metadata.version
                if event.type == "DELETED":
                    yield Changes({changed.metadata.key: None})
                elif event.type != "BOOKMARK":
                    yield Changes({changed.metadata.key: convert(changed)})
        return version

    @contextmanager
    def _request(
        self, purpose: str, method: str, path: str, **options: Any
    ) -> Iterator[httpx2.Response]:
        """A successful response. Any failure, also in reading it, names the purpose and server."""
        failed = f"cannot {purpose} at {self._http.base_url.netloc.decode()}"
        try:
            with closing(self._send(self._http.build_request(method, path, **options))) as response:
                if not response.is_success:
                    code = response.status_code
                    raise ApiError(f"{code} {_reason(response)}", code)
                yield response
        except (FlannelError, httpx2.HTTPError, *_UNREADABLE) as error:
            status = error.status if isinstance(error, ApiError) else 0
            raise ApiError(f"{failed}: {str(error) or type(error).__name__}", status) from error

    def _send(self, request: httpx2.Request) -> httpx2.Response:
        try:
            response = self._http.send(request, stream=True)
            for _ in range(_MOST_WAITS):  # Here, so that a listing keeps the pages that it has.
                asked = response.headers.get("Retry-After", "")
                is_busy = response.is_server_error and asked.isdecimal()
                if not is_busy and response.status_code != _TOO_MANY_REQUESTS:
                    break
                response.close()
                workers.sleep(min(int(asked) if asked.isdecimal() else 1, _LONGEST_WAIT_SECONDS))
                response = self._http.send(request, stream=True)
        except (httpx2.LocalProtocolError, ValueError):
            # Not the error's own text, which can quote the token.
            raise FlannelError("the token is malformed") from None
        return response


def _in_parts(response: httpx2.Response, page_type: type[Page[_O]]) -> Iterator[Page[_O]]:
    """Decode a page as it arrives: the server's cache may send every object in one page.

    The text is cut where an item seems to end. It is valid JSON only if one does end there.
    """
    held, due = bytearray(), _PART_BYTES
    for chunk in response.iter_bytes():
        held += chunk
        if len(held) > http.LARGEST_REPLY:
            raise ApiError(too_large("its reply", http.LARGEST_REPLY), _TOO_LARGE)
        if len(held) < due:
            continue
        cut = held.rfind(_BETWEEN_ITEMS) + 1
        try:
            part = msgspec.json.decode(held[:cut] + b"]}", type=page_type)
        except _UNREADABLE:  # If the fault is the server's, the last part has it too.
            due = 2 * len(held)
            continue
        held[: cut + 1] = b'{"metadata":%b,"items":[' % msgspec.json.encode(part.metadata)
        due = _PART_BYTES
        yield part
    yield msgspec.json.decode(held, type=page_type)


def _reason(response: httpx2.Response) -> str:
    with suppress(*_UNREADABLE):
        return msgspec.json.decode(http.body(response), type=Failure).message
    return response.reason_phrase
