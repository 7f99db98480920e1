"""The subnets whose host routes are ours. A Windows route cannot be marked, so a file says it."""

import json
import logging
import os
from collections.abc import Iterable

from cni import files, text
from cni.config import Field, Prefix
from cni.errors import CniError

log = logging.getLogger(__name__)


class LeasedSubnets:
    """A subnet is added before its route is written, and forgotten after its route has gone."""

    def __init__(self, subnet_file: str) -> None:
        self._path = f"{os.path.splitext(subnet_file)[0]}.leased.json"
        self._subnets = _load(self._path)

    def has(self, subnet: Prefix) -> bool:
        return subnet in self._subnets

    def add(self, subnets: Iterable[Prefix]) -> None:
        self.keep_only(self._subnets.union(subnets))

    def keep_only(self, subnets: set[Prefix]) -> None:
        if not subnets:
            files.remove(self._path)
        elif subnets != self._subnets or not os.path.exists(self._path):
            files.make_directories(os.path.dirname(self._path))
            document = {"subnets": sorted(map(str, subnets))}
            files.replace(self._path, json.dumps(document, indent=1).encode(), 0o644)
        self._subnets = subnets


def _load(path: str) -> set[Prefix]:
    try:
        document = Field(text.parse_json(files.read(path) or b"{}", "it"))
        return {item.subnet() for item in document["subnets"].items()}
    except (OSError, CniError) as error:
        log.warning("routes to nodes that have left may stay, since %s is unread: %s", path, error)
        return set()
