"""What the daemon and the plugins make in HNS, for `uninstall`."""

import os
import time
from collections.abc import Iterator
from functools import partial

import hns
from cni.attach import windows_sandbox
from cni.endpoint import covers
from cni.ipam.known_stores import Location
from cni.leaks.traces import Holder
from flannel.backends.windows import datapath, host_routes
from flannel.backends.windows.leased_subnets import LeasedSubnets
from flannel.backends.windows.network import ON_THE_HOSTS_LINK
from flannel.errors import FlannelError
from flannel.model.netconf import NetConf
from flannel.model.options import Options
from flannel.tools.install import Step, pods
from flannel.tools.install.pods import Lease

_OUTAGE_SECONDS = 60


class WindowsNetwork:
    """The node's HNS network with its pods and routes, and the steps that remove them."""

    def __init__(
        self, client: hns.Client, subnet_file: str, stores: list[Location], lease: Lease
    ) -> None:
        self._client, self._routes_path = client, host_routes.path_beside(subnet_file)
        self._leased = LeasedSubnets(subnet_file)
        self._lease = lease
        names = {each.id: each.name for each in client.networks()}
        # A plugin names each endpoint after its network.
        self._endpoints = {
            (names[each.network_id], each.name.removesuffix(f"_{names[each.network_id]}")): each
            for each in client.endpoint_summaries()
            if each.network_id in names and each.name.endswith(f"_{names[each.network_id]}")
        }
        self._own_names = {each.name for each in self._on_the_link() if self._has_our_subnet(each)}
        self.pods = pods.find(stores, lease.networks, self._has_our_name)

    def attached(self) -> list[str]:
        return [each.name for each in self._pod_endpoints()]

    def steps(self, configs: list[NetConf]) -> Iterator[Step]:
        (config,) = configs
        removals = datapath(config, self._client, self._leased, Options()).removals()
        yield from (Step(text, remove) for text, remove in removals.items())
        for each in self._pod_endpoints():
            remove = partial(windows_sandbox.remove, self._client, each.id)
            yield Step(f"delete the endpoint {each.name}", remove)
        # Another's network may have the name, which is then why our daemon could not start.
        networks = [
            e for e in self._on_the_link() if e.name == config.name and self._has_our_subnet(e)
        ]
        for network in networks:
            text = f"delete the HNS network {network.name}, which can cut the host off for 25 s"
            yield Step(text, partial(self._delete, network))
        # A step of its own, since the cut can end this command along with a remote shell.
        if networks or os.path.exists(self._routes_path):
            yield Step("put back the host's routes, if any were lost", self._restore_routes)
        yield Step("forget the leased subnets", partial(self._leased.keep_only, set()))

    def _has_our_subnet(self, network: hns.Network) -> bool:
        prefixes = [each.prefix for each in network.subnets if each.prefix]
        return any(covers(ours, each) for ours in self._lease.networks for each in prefixes)

    def _has_our_name(self, network: str, holder: Holder) -> bool:
        return network in self._own_names and (network, holder.container) in self._endpoints

    def _pod_endpoints(self) -> list[hns.EndpointSummary]:
        known = {(location.network, holder.container) for location, holder in self.pods}
        return [
            endpoint
            for (network, container), endpoint in self._endpoints.items()
            if network in self._own_names or (network, container) in known
        ]

    def _delete(self, network: hns.Network) -> None:
        client, address = self._client, network.provider_address
        for each in client.endpoint_summaries():
            if each.network_id == network.id and not each.is_remote:
                windows_sandbox.remove(client, each.id)
        saved = host_routes.SavedRoutes(self._routes_path, client.host, self._leased.has)
        if address and (before := client.host.adapter_with(address)):
            saved.save(before, address)
        client.delete_network(network.id)
        # The switch comes down some time after its last network has gone.
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while address and before and not self._on_the_link() and time.monotonic() < deadline:
            if (after := client.host.adapter_with(address)) and after.ifindex != before.ifindex:
                break
            time.sleep(0.1)

    def _restore_routes(self) -> None:
        saved = host_routes.SavedRoutes(self._routes_path, self._client.host)
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while not saved.restore() or saved.lost:
            if saved.lost or time.monotonic() > deadline:
                remedy = "uninstall again, or add them by hand and delete that file"
                raise FlannelError(f"cannot restore the routes in {self._routes_path}; {remedy}")
            time.sleep(0.1)

    def _on_the_link(self) -> list[hns.Network]:
        return [each for each in self._client.networks() if each.type.lower() in ON_THE_HOSTS_LINK]
