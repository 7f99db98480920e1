"""TLS contexts that accept the certificates and files that Go accepts."""

import json
import os
import re
import ssl
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


def trusting(authority: bytes) -> ssl.SSLContext:
    """Trust each certificate in this PEM text, root or not. With no text, the system's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not authority:
        context.load_default_certs()
        return context
    for certificate in _CERTIFICATE.findall(pem_text(authority)):
        with suppress(ssl.SSLError, TypeError):  # One damaged entry does not spoil a bundle.
            context.load_verify_locations(cadata=certificate)
    if not context.cert_store_stats()["x509"]:
        raise ValueError("the certificate authority holds no PEM certificate")
    return context


def pem_text(content: bytes) -> str:
    """PEM is ASCII, but its file may be in any encoding, and have comments in any language."""
    return content.decode(json.detect_encoding(content), errors="replace")


def present(context: ssl.SSLContext, certificate: str, key: str) -> None:
    with _as_file(f"{certificate}\n{key}".encode()) as path:  # ssl reads keys only by path.
        context.load_cert_chain(path, password=lambda: b"")  # Never ask the terminal for one.


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    if sys.platform == "linux":  # In memory: no key on disk, and no need for free space.
        with open(os.memfd_create("client.pem"), "wb") as file:
            file.write(content)
            file.flush()
            yield f"/proc/self/fd/{file.fileno()}"
    else:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "client.pem")
            try:
                path.write_bytes(content)
            except OSError as error:  # A failed write does not say which disk is full.
                raise OSError(error.errno, error.strerror, str(path)) from error
            yield str(path)
