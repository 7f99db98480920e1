from ipaddress import ip_network

import pytest

from cni.config import Field
from cni.errors import ConfigError
from flannel.stores import pool


def parsed(network, **config):
    return pool.parse(Field(config), ip_network(network))


@pytest.mark.parametrize(
    ("network", "config", "first", "last"),
    [
        ("10.244.0.0/16", {}, "10.244.1.0/24", "10.244.255.0/24"),
        ("10.244.0.0/24", {}, "10.244.0.64/26", "10.244.0.192/26"),
        ("10.0.0.0/8", {"SubnetLen": 20, "SubnetMax": "10.9.0.0"}, "10.0.16.0/20", "10.9.0.0/20"),
        ("fd00::/48", {"IPv6SubnetMin": "fd00:0:0:5::"}, "fd00:0:0:5::/64", "fd00:0:0:ffff::/64"),
    ],
)
def test_bounds_are_upstreams(network, config, first, last):
    assert tuple(map(str, parsed(network, **config)[1:])) == (first, last)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"SubnetLen": 17}, "SubnetLen: 17 is not a whole number from 18 to 30"),
        ({"SubnetMin": "10.244.1.1"}, "SubnetMin: 10.244.1.1 is not the start of a /24"),
        ({"SubnetMax": "10.245.0.0"}, "SubnetMax: 10.245.0.0 is not"),
        ({"SubnetMin": "10.244.9.0", "SubnetMax": "10.244.2.0"}, "comes before"),
    ],
)
def test_bad_bounds_are_named(config, named):
    with pytest.raises(ConfigError, match=named):
        parsed("10.244.0.0/16", **config)


def test_a_choice_overlaps_no_lease_of_any_size_and_prefers_the_previous():
    subnets = parsed("10.244.0.0/21")
    taken = [ip_network(each) for each in ("10.244.0.0/22", "10.244.4.128/25", "10.244.7.0/24")]
    previous = ip_network("10.244.6.0/24")
    chosen = {str(subnets.choose(taken, ip_network("10.244.4.0/24"))) for _ in range(60)}
    assert chosen == {"10.244.5.0/24", "10.244.6.0/24"}
    assert {subnets.choose(taken, previous) for _ in range(20)} == {previous}
