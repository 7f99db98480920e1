"""What a daemon tells the cluster of its health. In Kubernetes, this is a condition on its Node."""

import re
from collections.abc import Mapping
from typing import NamedTuple

CONDITION = "FlannelReady"

_READY = "Ready"
_LONGEST_MESSAGE = 500


class Report(NamedTuple):
    reason: str  # Ready, NotReady, TunnelBlocked, Stopped or Exited.
    message: str

    @classmethod
    def ready(cls, version: str, settings: Mapping[str, object]) -> "Report":
        """`settings` are those that all nodes must share, and that no lease shows."""
        pairs = " ".join(f"{name}={value}" for name, value in settings.items())
        return cls(_READY, f"pyflannel {version} is ready, with {pairs}")

    @classmethod
    def failing(cls, reason: str, problem: str) -> "Report":
        return cls(reason, problem[:_LONGEST_MESSAGE].encode(errors="replace").decode())

    @property
    def is_healthy(self) -> bool:
        return self.reason == _READY

    @property
    def settings(self) -> dict[str, str]:
        return dict(re.findall(r" (\w+)=(\S+)", self.message)) if self.is_healthy else {}
