"""Whether NetworkPolicy allows a connection, by the compiler that the nodes run."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from flannel.clients.kubernetes import ApiError, KubernetesClient
from flannel.clients.kubernetes_types import NODES
from flannel.errors import FlannelError
from flannel.policy import addresses, objects
from flannel.policy.compiler import Compiler
from flannel.policy.model import LAST_PORT, PROTOCOLS, Direction, Pod, PortName

_NOT_FOUND = 404


class End(NamedTuple):
    address: int
    pod: Pod | None  # None for an address that no pod on the pod network has.


class Question(NamedTuple):
    client: str  # NAMESPACE/POD or an address.
    server: str
    port: str  # A number or a name.
    protocol: str

    @classmethod
    def parse(cls, client: str, target: str) -> "Question":
        server, _, rest = target.rpartition(":")
        port, _, protocol = rest.partition("/")
        is_bracketed = server.startswith("[") and server.endswith("]")
        if not server or not port or (":" in server and not is_bracketed):
            forms = "NAMESPACE/POD:PORT, ADDRESS:PORT or [IPV6]:PORT"
            raise FlannelError(f"{target!r} must be {forms}, with /udp or /sctp if it is not TCP")
        if port.isdecimal() and not (len(port) < 6 and 0 < int(port) <= LAST_PORT):
            raise FlannelError(f"the port {port} must be from 1 to {LAST_PORT}")
        if (protocol := protocol.upper() or "TCP") not in PROTOCOLS:
            raise FlannelError(f"the protocol {protocol!r} must be one of {', '.join(PROTOCOLS)}")
        return cls(client, server[1:-1] if is_bracketed else server, port, protocol)


def report(api: KubernetesClient, question: Question) -> dict[str, Any]:
    """One verdict for each address family that both ends have."""
    compiler = Compiler()
    compiler.update(
        {each.metadata.key: objects.pod(each) for each in api.list(objects.PODS)},
        {each.metadata.key: objects.labels(each) for each in api.list(objects.NAMESPACES)},
        {each.metadata.key: objects.policy(each) for each in api.list(objects.POLICIES)},
        {},
    )
    clients, servers = (_ends(compiler, each) for each in (question.client, question.server))
    connections = [
        _connection(api, compiler, question, client, server)
        for client in clients
        for server in servers
        if addresses.version(client.address) == addresses.version(server.address)
    ]
    if not connections:
        raise FlannelError(f"{question.client} and {question.server} share no address family")
    return {"allowed": all(each["allowed"] for each in connections), "connections": connections}


def _ends(compiler: Compiler, written: str) -> list[End]:
    directory = compiler.directory
    with suppress(ValueError):
        address = addresses.parse(written.removeprefix("[").removesuffix("]"))
        return [End(address, directory.owners.get(address))]
    if "/" not in written:
        raise FlannelError(f"{written!r} must be NAMESPACE/POD or an address")
    if not (pod := directory.pods.get(written)):
        raise FlannelError(f"the cluster has no pod {written}")
    if pod.has_finished:
        raise FlannelError(f"the pod {written} has finished, and has no address any more")
    if not pod.addresses:
        raise FlannelError(f"the pod {written} has no address yet")
    if pod.is_on_host_network:
        return [End(address, None) for address in pod.addresses]
    for address in pod.addresses:
        if (owner := directory.owners[address]) is not pod:
            raise FlannelError(f"the address of the pod {written} now belongs to {owner.key}")
    return [End(address, pod) for address in pod.addresses]


def _connection(
    api: KubernetesClient, compiler: Compiler, question: Question, client: End, server: End
) -> dict[str, Any]:
    protocol, port = PROTOCOLS[question.protocol], _port(question, server)

    def verdict(direction: Direction, end: End, peer: End) -> dict[str, Any]:
        if end.pod is None:
            return _verdict("not-a-pod")
        policies, rules = compiler.judge(end.pod, direction, peer.address, protocol, port)
        if not policies:
            return _verdict("not-isolated")
        if rules:
            return _verdict("rule", policies, rules)
        if peer.address == end.address:
            return _verdict("itself", policies)
        if direction == "ingress" and not peer.pod and peer.address in _node(api, end.pod.node):
            return _verdict("own-node", policies)
        return _verdict("no-rule", policies)

    egress, ingress = verdict("egress", client, server), verdict("ingress", server, client)
    return {
        "allowed": egress["allowed"] and ingress["allowed"],
        "client": _shown(client),
        "server": _shown(server),
        "protocol": question.protocol,
        "port": port,
        "egress": egress,
        "ingress": ingress,
    }


def _verdict(
    reason: str, policies: list[str] | None = None, rules: list[tuple[str, int]] | None = None
) -> dict[str, Any]:
    return {
        "allowed": reason != "no-rule",
        "reason": reason,
        "isolatedBy": policies or [],
        "allowedBy": [{"policy": policy, "rule": index} for policy, index in rules or ()],
    }


def _shown(end: End) -> dict[str, str | None]:
    return {"pod": end.pod.key if end.pod else None, "address": str(addresses.address(end.address))}


def _port(question: Question, server: End) -> int:
    if question.port.isdecimal():
        return int(question.port)
    name = PortName(PROTOCOLS[question.protocol], question.port)
    if server.pod and (numbers := server.pod.numbers_of(name)):
        return numbers[0]
    raise FlannelError(f"{question.server} has no {question.protocol} port named {question.port!r}")


def _node(api: KubernetesClient, name: str) -> Iterator[int]:
    """The Node's addresses, and those of its VTEP, its pods' gateway and its HNS endpoint."""
    try:
        node = api.get(NODES, name)
    except ApiError as error:
        if error.status == _NOT_FOUND:
            return
        raise
    for each in node.status.addresses:
        with suppress(ValueError):  # A host name.
            yield addresses.parse(each.address)
    about = node.metadata
    backends = [kind for key, kind in about.annotations.items() if key.endswith("backend-type")]
    has_endpoint = about.labels.get("kubernetes.io/os") == "windows" and "host-gw" in backends
    for cidr in node.spec.cidrs:
        first, _ = addresses.parse_range(cidr)
        yield from (first, first + 1)
        if has_endpoint:
            yield first + 2
