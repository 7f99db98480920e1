"""The Windows daemon's parts, in this process, on the simulator."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ipaddress import IPv4Address, IPv4Network
from unittest.mock import patch

from flannel.backends.underlay import Underlay
from flannel.backends.windows import WindowsBackend
from flannel.backends.windows.host_routes import SavedRoutes
from flannel.model.lease import Lease, claim_for
from flannel.model.netconf.host_gw import HostGw
from flannel.model.netconf.vxlan import Vxlan
from flannel.model.options import Options
from hns.testing import documents
from tests.simulator import model
from vxlan.peers import Peer

OVERLAY = Vxlan(IPv4Network("10.244.0.0/16"), "flannel.4096", 4096, 4789)
BRIDGE = HostGw(OVERLAY.network, "cbr0")
SUBNET = IPv4Network("10.244.1.0/24")
ADDRESS = IPv4Address(model.MANAGEMENT_IP)
UNDERLAY = Underlay("eth0", 2, 1500, ADDRESS, ADDRESS)


@contextmanager
def about_to_create(sim, add, *arguments):
    """Holds `add` just before HNS makes its endpoint, until the block ends. Yields its future."""
    has_arrived, may_go_on, call = threading.Event(), threading.Event(), sim.call

    def slow(function, *args):
        if function == "HcnCreateEndpoint":
            has_arrived.set()
            assert may_go_on.wait(30)
        return call(function, *args)

    with patch.object(sim, "call", slow), ThreadPoolExecutor() as pool:
        adding = pool.submit(add, *arguments)
        try:
            assert has_arrived.wait(30)
            yield adding
        finally:
            may_go_on.set()


def peer(number, host=None):
    public_ip = IPv4Address(f"192.0.2.{host or 10 * number}")
    return Peer(IPv4Network(f"10.244.{number}.0/24"), public_ip, bytes([10, 0, 0, 0, 0, number]))


class Node:
    """A daemon that has just started."""

    def __init__(self, client, directory, config=OVERLAY, **options):
        self.redials = 0
        self.routes_file, self.store = directory / "subnet.routes.json", directory / config.name
        self.saved = SavedRoutes(str(self.routes_file), client.host)
        self.options = Options(
            ipam_dir=str(directory), subnet_file=f"{directory}/subnet.env", **options
        )
        self.backend = WindowsBackend(config, client, self.options, self._redial)

    def reconcile(self, *peers, subnet=SUBNET, underlay=UNDERLAY):
        mac = self.backend.prepare(underlay, subnet, None, force_mac=False)
        self.backend.sync(list(peers))
        self.backend.prepare_for_pods(subnet)
        return mac

    def _redial(self):
        self.redials += 1


def lease_for(peer, config):
    return Lease(claim_for(peer, config), backend_type=config.backend)


def remote_subnets(sim):
    networks = sim.all("Network")
    return [each for n in networks for each in documents.settings(n, "RemoteSubnetRoute")]


def routes(sim):
    return {each["DestinationPrefix"]: each["ProviderAddress"] for each in remote_subnets(sim)}
