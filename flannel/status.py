"""What `pyflannel status` shows: the daemon's document, and whether the daemon is running."""

import os
from collections.abc import Iterator
from typing import Any

from cni import daemon_status, files, text
from cni.config import Field
from flannel.errors import FlannelError
from flannel.reading import reading


def read(subnet_file: str) -> dict[str, Any]:
    path = daemon_status.path_beside(subnet_file)
    with reading(path):
        if (content := files.read(path)) is None:
            raise FlannelError(
                f"there is no {path}: our flanneld has not run with this --subnet-file"
            )
        document = Field(text.parse_json(content, path))
        is_running = _is_locked(daemon_status.lock_beside(subnet_file))
        status = document.replaced(
            {"running": is_running, "ready": is_running and document["ready"].flag()}
        )
        list(describe(status))  # So that a damaged document is refused here, by its path.
        return status


def describe(status: dict[str, Any]) -> Iterator[str]:
    document = Field(status)
    peers, error = document["peers"], str(document["error"].value or "")
    state = "ready" if status["ready"] else "not ready" if status["running"] else "not running"
    yield f"flanneld    {state}" + (f": {error}" if error else "")
    if node := document["node"].text():
        yield f"node        {node}"
        yield f"subnet      {', '.join(document['subnets'].texts()) or 'none yet'}"
        yield f"backend     {document['backend'].text()}"
        counts = (
            f"{peers[each].number(0, 2**32)} {each}" for each in ("programmed", "pending", "faulty")
        )
        yield f"peers       {', '.join(counts)}"
    yield from (f"  pending   {name}" for name in peers["pendingNodes"].texts())
    yield from (f"  faulty    {name}: {why}" for name, why in peers["faults"].mapping().items())
    if address := document["sourceVip"].text():
        yield f"source VIP  {address}"
    for pod, address in document["lostPods"].mapping().items():
        yield f"lost pod    {pod} ({address}) has no endpoint; delete it"


def _is_locked(path: str) -> bool:
    try:
        if os.path.exists(path):
            with files.locked(path, wait=False):
                pass
    except BlockingIOError:
        return True
    return False
