"""The node's adapter on Windows, where HNS renames adapters and adds its own."""

from ipaddress import ip_address, ip_network
from types import SimpleNamespace

import pytest

from flannel.backends.underlay import Locator, windows_host
from flannel.errors import FlannelError, SetupError
from flannel.model.lease import Claim
from flannel.model.options import Options
from hns.iphelper import Adapter, HostRoute


def locator(adapters, defaults, **options):
    """`defaults` has the indexes of the adapters with a default route, the best first."""
    routes = [
        HostRoute(ip_network("0.0.0.0/0"), None, index, n) for n, index in enumerate(defaults)
    ]
    helper = SimpleNamespace(
        adapters=lambda: [
            Adapter(name, index, 1500, list(map(ip_address, addresses.split())))
            for index, (name, addresses) in enumerate(adapters.items(), 1)
        ],
        default_ifindex=lambda: next(iter(defaults), None),
        routes=lambda: routes,
    )
    return Locator(windows_host(helper), Options(**options), 4)


@pytest.mark.parametrize("options", [{}, {"iface_regex": ["^vEth"]}, {"iface_regex": [r"^1"]}])
def test_host_gws_own_endpoint_is_never_taken(options):
    adapters = {"vEthernet (cbr0_ep)": "10.244.1.2", "vEthernet (Ethernet)": "192.0.2.10"}
    assert str(locator(adapters, [1, 2], **options).locate().address) == "192.0.2.10"


def test_a_numbered_switch_adapter_is_found_by_its_nics_name():
    adapters = {"Ethernet 2": "10.0.0.1", "Ethernet": "", "vEthernet (Ethernet) 2": "192.0.2.10"}
    assert locator(adapters, [1], iface=["Ethernet"]).locate().name == "vEthernet (Ethernet) 2"


@pytest.mark.parametrize("iface", [["Ethernet"], []])
def test_an_adapter_with_only_a_link_local_address_is_waited_for(iface):
    adapters, defaults = {"vEthernet (Ethernet)": "169.254.7.7"}, []
    found = locator(adapters, defaults, iface=iface)
    with pytest.raises(FlannelError, match="waiting for vEthernet") as waiting:
        found.locate()
    assert not isinstance(waiting.value, SetupError)
    adapters["vEthernet (Ethernet)"] += " 192.0.2.10"
    defaults.append(1)
    assert str(found.locate().address) == "192.0.2.10"


def test_the_internal_ip_comes_after_the_published_address_and_before_the_first():
    adapters = {"Ethernet": "192.0.2.200 192.0.2.10 192.0.2.77"}
    claim = Claim(internal_ips=(ip_address("192.0.2.10"),))
    assert str(locator(adapters, [1]).locate(None, claim).address) == "192.0.2.10"
    claim = claim._replace(public_ip=ip_address("192.0.2.77"))
    assert str(locator(adapters, [1]).locate(None, claim).address) == "192.0.2.77"
