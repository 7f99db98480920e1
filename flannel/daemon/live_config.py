"""The keys of net-conf.json that take effect without a restart."""

import logging
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

from cni import text
from cni.config import Field
from cni.limits import LARGEST_SETTINGS
from flannel.clients import workers
from flannel.clients.retries import Retries
from flannel.daemon.health import Health
from flannel.errors import TRANSIENT_ERRORS, SetupError
from flannel.inputs.reading import reading
from flannel.model import netconf, settings
from flannel.model.netconf import NetConf

log = logging.getLogger(__name__)

_POLL_SECONDS = 1


def file_contents(path: str) -> Iterator[bytes]:
    """The file, again and again. It is opened by name, since a ConfigMap swaps a symlink."""
    while True:
        with reading(path):
            content = text.read(path, LARGEST_SETTINGS)
        yield content.encode()
        workers.sleep(_POLL_SECONDS)


class LiveConfig:
    """Follows the file or the etcd key called `source`. `configs` is what is in effect.

    `contents` yields the whole document, at once and then at least after every change.
    """

    def __init__(
        self, configs: list[NetConf], source: str, contents: Callable[[], Iterator[bytes]]
    ) -> None:
        self.configs, self._source, self._contents = configs, source, contents

    def edits(self, health: Health) -> Iterator[bool]:
        """Yields now and then, and True when `configs` has changed."""
        retries, last = Retries(), None
        while True:
            try:
                for content in self._contents():
                    retries.succeeded()
                    is_new, last = content != last, content
                    yield is_new and self._take(content, health)
                workers.sleep(_POLL_SECONDS)
            except TRANSIENT_ERRORS as error:
                workers.sleep(retries.failed(error))
            yield False

    def _take(self, content: bytes, health: Health) -> bool:
        try:
            with reading(self._source):
                document = Field(text.parse_json(content, self._source, LARGEST_SETTINGS))
                written = netconf.parse(document, windows=sys.platform == "win32")
        except SetupError as error:
            log.warning("%s; the earlier settings stay in effect", error)
            health.describe("netConfProblem", str(error))
            return False
        by_family = {each.network.version: each for each in written}
        before = self.configs
        self.configs = [_with_ranges(c, by_family.get(c.network.version, c)) for c in before]
        problem = ""
        if self.configs != written:
            problem = f"{self._source} has changes that take effect only when flanneld restarts"
            log.warning("%s", problem)
        health.describe("netConfProblem", problem)
        if self.configs == before:
            return False
        in_effect = settings.net_conf(self.configs)
        health.describe("netConf", in_effect)
        for key in ("NATExceptions", "TunnelSources"):
            if in_effect[key] != settings.net_conf(before)[key]:
                log.info("%s is now: %s", key, ", ".join(in_effect[key]) or "empty")
        return True


def _with_ranges(config: NetConf, edited: NetConf) -> NetConf:
    return replace(
        config, nat_exceptions=edited.nat_exceptions, tunnel_sources=edited.tunnel_sources
    )
