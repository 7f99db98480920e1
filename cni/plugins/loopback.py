"""The `loopback` plugin, which containerd calls for every pod although no conflist names it."""

from contextlib import suppress

from cni.attach.linux_pod import pod_namespace
from cni.errors import CniError, Code
from cni.request import Owner, Request
from cni.result import Interface, IpConfig, Result
from vxlan import links

_NAME, _MAC = "lo", "00:00:00:00:00:00"


class Loopback:
    """Brings a pod's `lo` up, whatever CNI_IFNAME says."""

    def add(self, request: Request) -> Result:
        with pod_namespace(request) as (_, pod):
            link = links.get(pod, _NAME)
            pod.write(links.set_up(link))
            held = [
                each.address for each in links.address_entries(pod, link, scope=links.SCOPE_HOST)
            ]
        if request.config["prevResult"]:  # In a chain, the pod's addresses are another plugin's.
            return Result()
        first = {each.version: each for each in reversed(held)}
        # Without the index, containerd would take 127.0.0.1 for the pod's address.
        ips = [IpConfig(first[version], None, 0) for version in sorted(first)]
        return Result([Interface(_NAME, _MAC, request.netns)], ips)

    def delete(self, request: Request) -> None:
        # An error here would keep containerd from the pod network's DEL.
        with suppress(CniError), pod_namespace(request) as (_, pod):
            pod.write(links.set_down(links.get(pod, _NAME)))

    def check(self, request: Request) -> None:
        with pod_namespace(request) as (_, pod):
            if not links.get(pod, _NAME).is_up:
                raise CniError(Code.CHECK_FAILED, f"{_NAME} is down in {request.netns}")

    def gc(self, request: Request, keep: set[Owner]) -> None:
        """Nothing outlives the pod's namespace."""

    def status(self, request: Request) -> None:
        """It depends on nothing."""
