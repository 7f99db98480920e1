"""Each kind of case in Kubernetes' own NetworkPolicy suite, with the table that it must give.

A case changes the lab, and yields who may then connect. Every pod has the label `pod`, and every
namespace the label `ns`. A case starts and ends with the labels as they were.
"""

from ipaddress import ip_interface

CASES = {}
BOTH = ["Ingress", "Egress"]


def case(function):
    CASES[function.__name__] = function
    return function


def labels(**wanted):
    return {"matchLabels": wanted}


def expression(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


def peer(pods=None, namespaces=None):
    selectors = {"podSelector": pods, "namespaceSelector": namespaces}
    return {key: selector for key, selector in selectors.items() if selector is not None}


def ingress(name, *rules):
    """A policy for the pod of that name, or with None for every pod."""
    selector = labels(pod=name) if name else {}
    return {"podSelector": selector, "policyTypes": ["Ingress"], "ingress": list(rules)}


def egress(name, *rules):
    selector = labels(pod=name) if name else {}
    return {"podSelector": selector, "policyTypes": ["Egress"], "egress": list(rules)}


def blocks(lab, key, *, but=None):
    """The pod's addresses; or, with `but`, wide ranges that have host bits set, less that pod's."""
    if not but:
        return [{"ipBlock": {"cidr": str(ip_interface(each))}} for each in lab.addresses[key]]
    pairs = zip(lab.addresses[key], lab.addresses[but], strict=True)
    return [{"ipBlock": {"cidr": f"{a}/4", "except": [str(ip_interface(b))]}} for a, b in pairs]


def only_into(server, is_allowed):
    return lambda probe: probe.server != server or is_allowed(probe)


def only_out_of(client, is_allowed):
    return lambda probe: probe.client != client or is_allowed(probe)


def everything(probe):
    return True


@case
def default_deny(lab):
    lab.set_policies({"x/p": ingress(None)})
    yield lambda p: p.server[0] != "x"
    lab.set_policies({"x/p": egress(None)})
    yield lambda p: p.client[0] != "x"
    lab.set_policies({"x/p": {"podSelector": {}, "policyTypes": BOTH}})
    yield lambda p: "x" not in (p.client[0], p.server[0])
    lab.set_policies({})
    yield everything


@case
def an_empty_rule_allows_all_and_an_empty_selection_nothing(lab):
    nobody = {"from": [peer(labels(pod="nobody"), {})]}
    lab.set_policies({"x/deny": ingress(None, nobody), "x/all": ingress("a", {})})
    yield lambda p: p.server not in ("x/b", "x/c")


@case
def selectors(lab):
    lab.set_policies(
        {
            "x/pods": ingress("a", {"from": [peer(labels(pod="b"))]}),
            "x/namespaces": ingress("b", {"from": [peer(None, labels(ns="y"))]}),
            "x/and": ingress("c", {"from": [peer(labels(pod="b"), labels(ns="y"))]}),
            "y/or": ingress("a", {"from": [peer(labels(pod="b")), peer(None, labels(ns="z"))]}),
            "y/own": ingress("b", {"from": [peer({})]}),
            "y/name": ingress(
                "c", {"from": [peer(None, labels(**{"kubernetes.io/metadata.name": "z"}))]}
            ),
            "z/in": ingress(
                "a",
                {"from": [peer(expression("pod", "In", "b", "c"), expression("ns", "NotIn", "z"))]},
            ),
            "z/exists": ingress("b", {"from": [peer(expression("absent", "Exists"), {})]}),
            "z/absent": ingress("c", {"from": [peer(expression("absent", "DoesNotExist"))]}),
        }
    )
    clients = {
        "x/a": "x/b",
        "x/b": "y/a y/b y/c",
        "x/c": "y/b",
        "y/a": "y/b z/a z/b z/c",
        "y/b": "y/a y/c",
        "y/c": "z/a z/b z/c",
        "z/a": "x/b x/c y/b y/c",
        "z/b": "",
        "z/c": "z/a z/b",
    }
    yield lambda p: p.client in clients[p.server]


@case
def ports_and_stacked_policies(lab):
    from_y = {"from": [peer(None, labels(ns="y"))], "ports": [{"port": 81}]}
    lab.set_policies(
        {
            "x/one": ingress("a", from_y),
            "x/two": ingress("a", {"ports": [{"port": 80, "protocol": "UDP"}]}),
            "x/protocol": ingress("b", {"ports": [{"protocol": "UDP"}]}),
            "x/sctp": ingress("c", {"ports": [{"protocol": "SCTP", "port": 80}]}),
            "y/range": ingress("a", {"ports": [{"port": 70, "endPort": 80}]}),
            "y/ranges": ingress("b", {"ports": [{"port": 81, "endPort": 90}, {"port": 7}]}),
        }
    )
    servers = {
        "x/a": lambda p: p[2:] == ("UDP", 80) or (p.client[0] == "y" and p[2:] == ("TCP", 81)),
        "x/b": lambda p: p.protocol == "UDP",
        "x/c": lambda p: False,
        "y/a": lambda p: p[2:] == ("TCP", 80),
        "y/b": lambda p: p[2:] == ("TCP", 81),
    }
    yield lambda p: servers.get(p.server, everything)(p)


@case
def named_ports(lab):
    def is_web(probe):
        return probe[2:] == ("TCP", 81 if probe.server.endswith("c") else 80)

    lab.set_policies({"x/p": ingress(None, {"ports": [{"port": "web"}, {"port": "dns"}]})})
    yield lambda p: p.server[0] != "x" or is_web(p)  # dns is a UDP port's name.
    to_y = {"to": [peer(None, labels(ns="y"))], "ports": [{"port": "dns", "protocol": "UDP"}]}
    lab.set_policies({"x/p": egress(None, {"ports": [{"port": "web"}]}, to_y)})
    yield lambda p: p.client[0] != "x" or is_web(p) or (p.server[0], *p[2:]) == ("y", "UDP", 81)


@case
def relabelling(lab):
    friends = [peer(labels(friend="yes"), {}), peer(None, labels(friend="yes"))]
    lab.set_policies({"x/p": {"podSelector": labels(shy="yes"), "ingress": [{"from": friends}]}})
    lab.label("x/a", shy="yes")
    yield lambda p: p.server != "x/a"
    lab.label("y/b", friend="yes")
    lab.label("z", friend="yes")
    yield only_into("x/a", lambda p: p.client == "y/b" or p.client[0] == "z")
    lab.label("y/b", friend=None)
    lab.label("z", friend=None)
    yield lambda p: p.server != "x/a"
    lab.label("x/a", shy=None)
    yield everything


@case
def ip_blocks(lab):
    lab.set_policies({"x/p": egress("a", {"to": blocks(lab, "y/b")})})
    yield only_out_of("x/a", lambda p: p.server == "y/b")
    excepting = {"x/p": egress("a", {"to": blocks(lab, "x/a", but="x/b")})}
    lab.set_policies(excepting)
    yield only_out_of("x/a", lambda p: p.server != "x/b")
    again = egress("a", {"to": blocks(lab, "x/b"), "ports": [{"port": 80}]})
    lab.set_policies(excepting | {"x/again": again})
    yield only_out_of("x/a", lambda p: p.server != "x/b" or p[2:] == ("TCP", 80))
    lab.set_policies({"y/p": ingress("a", {"from": blocks(lab, "x/a", but="z/c")})})
    yield only_into("y/a", lambda p: p.client != "z/c")


@case
def both_directions_must_allow(lab):
    to_y = egress("a", {"to": [peer(None, labels(ns="y"))]})
    from_b = ingress("a", {"from": [peer(labels(pod="b"), {})]})
    lab.set_policies({"x/p": to_y, "y/p": from_b, "x/in": ingress("a", {"ports": [{"port": 80}]})})
    yield (
        lambda p: (
            (p.client != "x/a" or p.server[0] == "y")
            and (p.server != "y/a" or p.client[2] == "b")
            and (p.server != "x/a" or p[2:] == ("TCP", 80))
        )
    )
    # Without policyTypes, an egress rule closes ingress too.
    lab.set_policies({"x/p": {"podSelector": labels(pod="a"), "egress": [{}]}})
    yield lambda p: p.server != "x/a"
