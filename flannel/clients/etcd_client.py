"""etcd's v3 API, through the JSON gateway that its client port serves."""

import base64
import json
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2

from flannel.clients import http, proxies
from flannel.clients.credentials import Certificate
from flannel.clients.tls import trusting
from flannel.errors import FlannelError, SetupError

# What etcd says when a new login helps.
_STALE_TOKEN = (
    "invalid auth token",  # It expired, or the member restarted.
    "revision of auth store is old",  # A user or a role changed.
    "revision in header is old",  # The same, before etcd gave this error a gRPC status.
    "user name is empty",  # Authentication was turned on after the login.
)
_NO_GATEWAY = (
    "; flanneld needs etcd's JSON gateway: start etcd with --enable-grpc-gateway, "
    "and if it has --listen-client-http-urls, use those as the endpoints"
)
# Otherwise a member that has lost its quorum keeps a watch open, and sends it no changes.
_HEADERS = {"Grpc-Metadata-Hasleader": "true"}


def encoded(text: str | bytes) -> str:
    return base64.b64encode(text.encode() if isinstance(text, str) else text).decode()


def decoded(data: str) -> bytes:
    return base64.b64decode(data)


def under(prefix: str) -> dict[str, str]:
    """The range of keys that start with a prefix, which ends in a slash."""
    return {"key": encoded(prefix), "range_end": encoded(prefix[:-1] + "0")}


class EtcdClient:
    """Calls and watches on an etcd cluster. It logs in, and tries each endpoint in turn."""

    def __init__(
        self,
        endpoints: Sequence[str],
        cafile: str | None,
        certfile: str | None,
        keyfile: str | None,
        username: str,
        password: str,
    ) -> None:
        if bool(certfile) != bool(keyfile):
            raise SetupError("etcd's client certificate and its key go together")
        scheme = "https" if cafile or certfile else "http"
        try:
            self._endpoints = [
                http.server(
                    each if "://" in each else f"{scheme}://{each}", "https://192.0.2.1:2379"
                )
                for each in endpoints
            ]
            tls = trusting(Path(cafile).read_bytes() if cafile else b"")
            # gRPC, which Go's client speaks, reads HTTPS_PROXY for plain endpoints too.
            self._sessions = {
                each: http.client(tls, each, proxies.from_environment(each, "https"))
                for each in self._endpoints
            }
            pair = [Path(path) for path in (certfile, keyfile) if path]
            hook = Certificate(tls, lambda: [path.read_bytes() for path in pair])
        except (OSError, ValueError) as error:
            raise SetupError(
                f"cannot use etcd's endpoints, proxy or certificates: {error}"
            ) from error
        if not self._endpoints:
            raise SetupError("etcd needs an endpoint")
        for session in self._sessions.values():
            session.event_hooks["request"].append(hook)
        self._login = {"name": username, "password": password} if username else None
        self._token = ""

    def call(self, method: str, request: dict[str, Any]) -> dict[str, Any]:
        with self._open(method, request) as response:
            return _object(http.body(response))

    def watch(self, request: dict[str, Any], quiet_seconds: float) -> Iterator[dict[str, Any]]:
        """Replies, until the stream ends or has been silent this long."""
        timeout = http.watch_timeout(quiet_seconds)
        with self._open("watch", {"create_request": request}, timeout=timeout) as response:
            for message in map(_object, http.watched_lines(response)):
                result = message.get("result", {})
                reason = _reason(message) if "error" in message else result.get("cancel_reason")
                if reason and not int(result.get("compact_revision", 0)):
                    self._token = ""  # An expired one shows only here.
                    raise FlannelError(reason)
                yield result

    @contextmanager
    def _open(self, method: str, request: dict[str, Any], **how: Any) -> Iterator[httpx2.Response]:
        """On the first endpoint that answers, starting with the last that did."""
        failures = []
        for endpoint in list(self._endpoints):
            place = f"etcd at {endpoint.netloc.decode()}"
            try:
                response = self._authorised(endpoint, method, request, how)
            except (httpx2.HTTPError, FlannelError) as error:
                failures.append(f"{place}: {str(error) or type(error).__name__}")
                continue
            others = [each for each in self._endpoints if each != endpoint]
            self._endpoints = [endpoint, *others]
            try:
                with closing(response):
                    yield response
            except (httpx2.HTTPError, FlannelError) as error:
                self._endpoints = [*others, endpoint]
                raise FlannelError(f"{place}: {str(error) or type(error).__name__}") from error
            return
        raise FlannelError("; ".join(sorted(failures)))

    def _authorised(
        self, endpoint: httpx2.URL, method: str, request: dict[str, Any], how: dict[str, Any]
    ) -> httpx2.Response:
        if self._token or not self._login:
            try:
                return _checked(self._post(endpoint, method, request, self._token, how))
            except FlannelError as error:
                if not (self._login and any(sign in str(error) for sign in _STALE_TOKEN)):
                    raise
        self._token = self._log_in(endpoint)
        return _checked(self._post(endpoint, method, request, self._token, how))

    def _log_in(self, endpoint: httpx2.URL) -> str:
        try:
            reply = _checked(self._post(endpoint, "auth/authenticate", self._login, "", {}))
        except FlannelError as error:
            if "authentication is not enabled" in str(error):  # Go's client carries on too.
                return ""
            raise
        with closing(reply):
            return str(_object(http.body(reply)).get("token", ""))

    def _post(
        self, endpoint: httpx2.URL, method: str, body: object, token: str, how: dict[str, Any]
    ) -> httpx2.Response:
        url, headers = endpoint.join(f"/v3/{method}"), {**_HEADERS, "Authorization": token}
        headers = {name: value for name, value in headers.items() if value}
        session = self._sessions[endpoint]
        request = session.build_request("POST", url, json=body, headers=headers, **how)
        try:
            return session.send(request, stream=True)
        except httpx2.RemoteProtocolError as error:  # As from a port that speaks only gRPC.
            raise FlannelError(f"no HTTP reply ({error}){_NO_GATEWAY}") from error


def _checked(response: httpx2.Response) -> httpx2.Response:
    if response.is_success:
        return response
    with closing(response):
        body = http.body(response)
    said = body.decode(errors="replace").strip()[:200]
    with suppress(FlannelError):
        said = _reason(_object(body))
    hint = _NO_GATEWAY if response.status_code in (404, 415) else ""
    raise FlannelError(f"{response.status_code} {said}{hint}")


def _reason(message: dict[str, Any]) -> str:
    error = message.get("error")
    return str((error if isinstance(error, dict) else message).get("message", error))


def _object(data: bytes | bytearray) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(data), dict):
            return document
    raise FlannelError("its reply is not etcd's")
