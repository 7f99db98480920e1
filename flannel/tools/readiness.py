"""Whether pods can attach now. On Windows subnet.env survives a reboot, so HNS decides."""

import time
from collections.abc import Callable
from typing import NamedTuple

import hns
from cni import daemon_status, subnet_env
from cni.config import Prefix
from cni.errors import CniError
from flannel.backends.windows.network import gateway_name
from flannel.errors import TRANSIENT_ERRORS, FlannelError
from flannel.tools.survey import daemon

_POLL_SECONDS = 0.5


class Ready(NamedTuple):
    subnet: Prefix
    network: hns.Network | None  # On Windows.


def check(subnet_file: str, client: hns.Client | None, name: str | None = None) -> Ready:
    """Raises FlannelError with the reason. Without a name, the network is known by its subnet."""
    try:
        subnet = _leased(subnet_file)
        _refuse_if_node_list_is_wrong(subnet_file)
        return Ready(subnet, _live_network(client, subnet, name) if client else None)
    except TRANSIENT_ERRORS as error:
        reasons = (str(error), daemon_status.last_error(subnet_file))
        raise FlannelError("; ".join(filter(None, reasons))) from error


def wait(probe: Callable[[], Ready], seconds: float, report: Callable[[str], None]) -> Ready:
    """Zero seconds is no limit. Each new reason is reported once."""
    began, reason = time.monotonic(), ""
    while True:
        try:
            return probe()
        except FlannelError as error:
            if seconds and time.monotonic() - began >= seconds:
                raise FlannelError(f"not ready after {seconds:g} s: {error}") from error
            if str(error) != reason:
                report(reason := str(error))
        time.sleep(_POLL_SECONDS)


def _leased(subnet_file: str) -> Prefix:
    try:
        return subnet_env.load(subnet_file).subnets[0]
    except (OSError, CniError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise FlannelError(f"cannot use {subnet_file}: {reason}") from error


def _refuse_if_node_list_is_wrong(subnet_file: str) -> None:
    """The network may be up with a MAC or an address that no peer knows. Only flanneld can tell."""
    status = daemon.read(subnet_file)
    if status.is_running and status.flags.get("nodes-file") and not status.is_ready:
        raise FlannelError("flanneld is not ready")


def _live_network(client: hns.Client, subnet: Prefix, name: str | None) -> hns.Network:
    found = [
        network
        for network in client.networks(name)
        if network.type.lower() in ("overlay", "l2bridge")
        if any(each.prefix == subnet for each in network.subnets)
    ]
    if not found:
        raise FlannelError(f"HNS has no network {f'{name} ' if name else ''}for {subnet}")
    if len(found) > 1:
        names = " and ".join(network.name for network in found)
        raise FlannelError(f"{names} both have {subnet}; pass --network-name")
    (network,) = found
    if not network.provider_address or not client.host.adapter_with(network.provider_address):
        raise FlannelError(f"the host has no address on the HNS network {network.name} yet")
    if network.type.lower() == "l2bridge" and not client.host.adapter_with(subnet[2]):
        raise FlannelError(f"the gateway {gateway_name(network.name)} is not attached to the host")
    return network
