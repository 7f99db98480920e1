"""Runs the checks, one scratch network at a time, and leaves the host as it was."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import hns
from cni.endpoint import covers
from flannel.backends.windows.host_routes import SavedRoutes
from flannel.backends.windows.network import ON_THE_HOSTS_LINK, name_for_hns
from flannel.errors import FlannelError
from flannel.tools.selftest import checks, networks
from flannel.tools.selftest.scratch import RANGE, SUBNET, Broken, NotChecked, Scratch, expect

Verdict = Literal["held", "failed", "not checked"]

_FAILURES = (Broken, hns.HnsError, OSError, FlannelError)
_LINK_RETURNS = "The host's addresses come back, and its MTU does or can be put back."


class Finding(NamedTuple):
    check: str
    verdict: Verdict
    assumption: str
    detail: str = ""
    milliseconds: dict[str, float] | None = None


def run(
    client: hns.Client,
    report: Callable[[Finding], None],
    *,
    may_cut_link: bool,
    patience: float = 60,
) -> None:
    present = client.networks()
    for network in present:
        prefixes = [subnet.prefix for subnet in network.subnets if subnet.prefix]
        if any(covers(prefix, RANGE) or covers(RANGE, prefix) for prefix in prefixes):
            raise FlannelError(f"the HNS network {network.name} uses {RANGE}, which this needs")
    for check in checks.WITHOUT_A_NETWORK:
        step = partial(check, Scratch(client, patience))
        _judge(report, "Host", check.__name__, check.__doc__ or "", step)
    for network_type in checks.BY_NETWORK_TYPE:
        others = [
            network.name
            for network in present
            if network.type.lower() in set(ON_THE_HOSTS_LINK) - {network_type.lower()}
        ]
        if network_type != "NAT" and not may_cut_link:
            _skip(network_type, "it could interrupt the host's link; pass --yes", report)
        elif network_type != "NAT" and others:
            _skip(network_type, f"{others[0]}, of another type, has the host's link", report)
        elif network_type != "NAT" and not way_out(client.host):
            _skip(network_type, "the host has no default route, so no adapter to test on", report)
        else:
            _on_scratch_network(Scratch(client, patience), network_type, report)


def _judge(
    report: Callable[[Finding], None],
    group: str,
    name: str,
    assumption: str,
    step: Callable[[], dict[str, float] | str | None],
) -> bool:
    check = f"{group}/{name}"
    try:
        outcome = step()
    except NotChecked as reason:
        report(Finding(check, "not checked", assumption, str(reason)))
        return False
    except _FAILURES as error:
        report(Finding(check, "failed", assumption, str(error)))
        return False
    if isinstance(outcome, str):
        report(Finding(check, "held", assumption, outcome))
    else:
        report(Finding(check, "held", assumption, milliseconds=outcome))
    return True


def _on_scratch_network(
    scratch: Scratch, network_type: str, report: Callable[[Finding], None]
) -> None:
    judge = partial(_judge, report, network_type)
    link = None if network_type == "NAT" else _Link(scratch)
    create = partial(_create, scratch, network_type, link)
    try:
        if not judge("create", "HNS creates the network as we describe it.", create):
            _skip(network_type, "there is no network", report)
        elif link and not judge("link_returns", _LINK_RETURNS, link.survive):
            _skip(network_type, "the network was removed at once, to save the host", report)
        else:
            for check in checks.BY_NETWORK_TYPE[network_type]:
                judge(check.__name__, check.__doc__ or "", partial(check, scratch))
    finally:
        judge("clean_up", "All that was made can be removed.", partial(_close, scratch, link))


class _Link:
    """The host's way out, with its routes saved."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, self._host = scratch, scratch.client.host
        (self.adapter,) = way_out(self._host)
        self._path = os.path.join(tempfile.gettempdir(), f"{scratch.name}.routes.json")
        self._routes = SavedRoutes(self._path, self._host, lambda prefix: covers(RANGE, prefix))
        self._routes.save(self.adapter, self.adapter.addresses[0])

    def restore(self) -> None:
        self._scratch.until(self._routes.restore, f"{self.adapter.addresses[0]} is still missing")

    def survive(self) -> str | None:
        """Put back what the switch has cost the adapter, as flanneld does."""
        self.restore()
        for address in (each for each in self.adapter.addresses if not each.is_link_local):
            now = self._scratch.until(
                partial(self._host.adapter_with, address), f"{address} is lost"
            )
            if now.mtu != self.adapter.mtu:
                self._host.set_mtu(now.ifindex, self.adapter.mtu)
                return f"the MTU became {now.mtu}, and was put back"
        return None

    def release(self) -> None:
        """A switch that was built for the test comes down some time after its network has gone."""

        def is_as_before() -> bool:
            adapter = self._host.adapter_with(self.adapter.addresses[0])
            return self._routes.restore() and bool(adapter and adapter.name == self.adapter.name)

        self._scratch.until(is_as_before, f"the host is not back on {self.adapter.name}")
        lost = ", ".join(map(str, self._routes.lost))
        expect(not lost, f"the routes to {lost} could not be put back; see {self._path}")
        os.unlink(self._path)


def way_out(host: hns.IpHelper) -> list[hns.Adapter]:
    default = host.default_ifindex()
    return [each for each in host.adapters() if each.ifindex == default and each.addresses]


def _create(scratch: Scratch, network_type: str, link: _Link | None) -> None:
    adapter = name_for_hns(link.adapter, scratch.client.networks()) if link else ""
    networks.create(scratch.client, scratch.name, network_type, SUBNET, adapter)


def _close(scratch: Scratch, link: _Link | None) -> None:
    scratch.close()
    if scratch.leftovers:
        if link:
            link.restore()
        raise Broken("; ".join(scratch.leftovers))
    if link:
        link.release()


def _skip(network_type: str, reason: str, report: Callable[[Finding], None]) -> None:
    for check in checks.BY_NETWORK_TYPE[network_type]:
        name = f"{network_type}/{check.__name__}"
        report(Finding(name, "not checked", check.__doc__ or "", reason))
