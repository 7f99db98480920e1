"""Certificates and tokens. Files are rotated, and exec plugins' tokens expire, while we run."""

import json
import os
import ssl
import subprocess
from collections.abc import Callable, Generator
from datetime import UTC, datetime
from typing import Any

import httpx2

from cni import text
from cni.config import Field
from cni.errors import CniError
from cni.limits import LARGEST_SETTINGS
from flannel.clients import workers
from flannel.clients.kubeconfig_format import Exec
from flannel.clients.tls import pem_text, present
from flannel.errors import FlannelError

_EXEC_SECONDS = 60


class Certificate:
    """A request hook that keeps the TLS context's certificate and key as `read` gives them now."""

    def __init__(self, tls: ssl.SSLContext, read: Callable[[], list[bytes]]) -> None:
        self._tls, self._read = tls, read
        self._presented: list[bytes] = []
        self._refresh()

    def __call__(self, request: httpx2.Request) -> None:
        try:
            self._refresh()
        except OSError as error:  # Half way through a rotation, perhaps.
            raise FlannelError(f"cannot use the client certificate: {error}") from error

    def _refresh(self) -> None:
        if any(current := self._read()) and current != self._presented:
            present(self._tls, *map(pem_text, current))
            self._presented = current


class Token(httpx2.Auth):
    def __init__(self, token: str) -> None:
        self._token = token

    def auth_flow(
        self, request: httpx2.Request
    ) -> Generator[httpx2.Request, httpx2.Response, None]:
        request.headers["Authorization"] = f"Bearer {self._token}"
        yield request


class TokenFile(httpx2.Auth):
    """A token that is read for each request: a replaced one stays valid, so no 401 would tell."""

    def __init__(self, path: str, token: str) -> None:
        self._path, self._token = path, token

    def auth_flow(
        self, request: httpx2.Request
    ) -> Generator[httpx2.Request, httpx2.Response, None]:
        try:
            self._token = text.read(self._path, LARGEST_SETTINGS).strip() or self._token
        except (OSError, CniError) as error:
            if not self._token:  # Otherwise the last one serves, as in client-go.
                raise FlannelError(f"cannot read the token: {error}") from error
        request.headers["Authorization"] = f"Bearer {self._token}"
        yield request


class ExecPlugin(httpx2.Auth):
    """A token or a certificate from a program, which is run again on expiry or after a 401."""

    def __init__(
        self, tls: ssl.SSLContext, plugin: Exec, directory: str, cluster: dict[str, Any]
    ) -> None:
        if plugin.interactive_mode == "Always":
            raise ValueError("interactiveMode is Always, and the exec plugin gets no terminal")
        self._tls, self._install_hint = tls, plugin.install_hint or ""
        has_path = os.path.dirname(plugin.command)
        program = os.path.join(directory, plugin.command) if has_path else plugin.command
        self._command = [program, *(plugin.args or [])]
        spec: dict[str, Any] = {"interactive": False}
        if plugin.provide_cluster_info:
            spec["cluster"] = cluster
        info = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
        self._env = {each.name: each.value for each in plugin.env or []}
        self._env["KUBERNETES_EXEC_INFO"] = json.dumps(info, default=str)  # YAML has dates.
        self._token, self._expiry = "", datetime.min.replace(tzinfo=UTC)

    def auth_flow(
        self, request: httpx2.Request
    ) -> Generator[httpx2.Request, httpx2.Response, None]:
        if datetime.now(UTC) < self._expiry and (yield self._signed(request)).status_code != 401:
            return
        self._renew()
        yield self._signed(request)

    def _signed(self, request: httpx2.Request) -> httpx2.Request:
        if self._token:
            request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _renew(self) -> None:
        try:
            status = Field(text.parse_json(self._run(), "it"))["status"].required()
            if certificate := status["clientCertificateData"].text():
                present(self._tls, certificate, status["clientKeyData"].text())
            else:
                status["token"].required()
            expiry = status["expirationTimestamp"].text("9999-01-01T00:00:00Z")
            self._token = status["token"].text()
            self._expiry = datetime.fromisoformat(expiry).astimezone(UTC)
        except (CniError, ValueError, ssl.SSLError):
            # Not the error's own text, which can quote the token.
            raise FlannelError(f"the output of {self._command[0]} is malformed") from None

    def _run(self) -> bytes:
        try:
            done = workers.run(self._command, {**os.environ, **self._env}, _EXEC_SECONDS)
        except subprocess.TimeoutExpired:  # Its text has the arguments, which may be secret.
            raise FlannelError(f"{self._command[0]} gave no answer in {_EXEC_SECONDS} s") from None
        except OSError as error:
            problem = f"cannot run {self._command[0]}: {error.strerror}"
            hint = " ".join(self._install_hint.split())
            raise FlannelError(f"{problem}. {hint}" if hint else problem) from error
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()[-300:]
            raise FlannelError(f"{self._command[0]} exited with {done.returncode}: {said}")
        return done.stdout
