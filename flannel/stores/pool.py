"""The subnets that nodes may take for themselves, when no controller hands them out."""

import random
from collections.abc import Collection, Iterator
from ipaddress import ip_network
from itertools import islice
from typing import NamedTuple

import netaddr

from cni.config import Field, Prefix
from cni.endpoint import covers
from flannel.errors import FlannelError

_USUAL_LENGTH = {4: 24, 6: 64}
_CHOICES = 100  # Nodes that start together then seldom want the same one.


class Pool(NamedTuple):
    network: Prefix
    first: Prefix
    last: Prefix

    def offers(self, subnet: Prefix | None) -> bool:
        if subnet is None or not covers(self.network, subnet):
            return False
        low, at, high = (int(each.network_address) for each in (self.first, subnet, self.last))
        return subnet.prefixlen == self.first.prefixlen and low <= at <= high

    def choose(self, taken: Collection[Prefix], previous: Prefix | None) -> Prefix:
        free = netaddr.IPSet(netaddr.IPRange(str(self.first[0]), str(self.last[-1])))
        free -= netaddr.IPSet(map(str, taken))
        if previous and self.offers(previous) and netaddr.IPNetwork(str(previous)) in free:
            return previous
        if choices := list(islice(self._subnets_of(free), _CHOICES)):
            return random.choice(choices)
        raise FlannelError(f"every subnet from {self.first} to {self.last} is taken")

    def _subnets_of(self, free: netaddr.IPSet) -> Iterator[Prefix]:
        for block in (ip_network(str(each)) for each in free.iter_cidrs()):
            if block.prefixlen <= self.first.prefixlen:
                yield from block.subnets(new_prefix=self.first.prefixlen)


def parse(config: Field, network: Prefix) -> Pool:
    stem = "Subnet" if network.version == 4 else "IPv6Subnet"
    shortest, longest = network.prefixlen + 2, network.max_prefixlen - 2
    if shortest > longest:
        raise config.error(f"the network {network} is too small for four subnets")
    written = config[f"{stem}Len"]
    length = max(_USUAL_LENGTH[network.version], shortest)
    if written.value not in (None, 0):
        length = written.number(shortest, longest)
    size = 2 ** (network.max_prefixlen - length)

    def bound(field: Field, default: int) -> Prefix:
        address = field.optional_address()
        if address is None or address.is_unspecified:
            address = network[default]
        if address not in network or int(address) % size:
            raise field.error(f"{address} is not the start of a /{length} in {network}")
        return ip_network((address, length))

    # The first subnet is left out, as its address is also the network's.
    first, last = bound(config[f"{stem}Min"], size), bound(config[f"{stem}Max"], -size)
    if int(first.network_address) > int(last.network_address):
        raise config[f"{stem}Max"].error(f"{last} comes before {first}")
    return Pool(network, first, last)
