import pytest

from hns.policies import to_v2
from tests.support.calls import v2

NET = "10.96.0.0/12"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (
            {"Type": "OutBoundNAT", "ExceptionList": [NET], "VIP": "10.0.0.1"},
            v2("OutBoundNAT", Exceptions=[NET], VirtualIP="10.0.0.1"),
        ),
        (
            {"type": "outboundnat", "settings": {"exceptionList": [NET]}},
            v2("OutBoundNAT", Exceptions=[NET]),
        ),
        (
            {"Type": "ROUTE", "DestinationPrefix": NET, "NeedEncap": True},
            v2("SDNRoute", DestinationPrefix=NET, NeedEncap=True),
        ),
        (v2("SDNROUTE", destinationPrefix=NET), v2("SDNRoute", DestinationPrefix=NET)),
        ({"Type": "PA", "PA": "192.0.2.1"}, v2("ProviderAddress", ProviderAddress="192.0.2.1")),
        (
            {"Type": "NAT", "Protocol": "UDP", "InternalPort": 53, "ExternalPortReserved": True},
            v2("PortMapping", Protocol=17, InternalPort=53, Flags=4),
        ),
        (
            {"Type": "ACL", "Action": "Block", "Protocol": 6, "LocalPort": 80, "RemotePort": 0},
            v2("ACL", Action="Block", Protocols="6", LocalPorts="80"),
        ),
        ({"Type": "ACL", "Protocol": 256, "LocalPort": 256}, v2("ACL", LocalPorts="256")),
        ({"Type": "PROXY", "ExceptionList": [NET]}, v2("L4Proxy", Exceptions=[NET])),
        ({"Type": "QOS", "Rate": 1}, v2("QOS", Rate=1)),
        (v2("Future", anyThing={"deep": 0}), v2("Future", anyThing={"deep": 0})),
    ],
)
def test_either_spelling_becomes_v2(written, expected):
    assert to_v2(written).to_json() == expected


@pytest.mark.parametrize(
    ("written", "problem"),
    [
        ({"Settings": {}}, "needs a .Type"),
        ({"Type": "ACL", "Settings": [1]}, "must be an object"),
        ({"Type": "ACL", "ServiceName": "web"}, "ServiceName exists only"),
        ({"Type": "NAT", "Protocol": "quic"}, "'quic' is not a protocol"),
        (v2("OutBoundNAT", Exceptions=[NET]) | {"ExceptionList": ["10.0.0.0/8"]}, "given twice"),
    ],
)
def test_what_cannot_be_translated_is_refused(written, problem):
    with pytest.raises(ValueError, match=problem):
        to_v2(written)
