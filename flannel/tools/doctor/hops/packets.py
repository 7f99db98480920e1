"""Real pings from inside pods: to their node, to each other, to a few peers and to the router."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import NamedTuple

from cni import files
from cni.config import Address
from flannel.clients import echo
from flannel.errors import FlannelError
from flannel.model.netconf import NetConf
from flannel.tools.doctor import probe
from flannel.tools.doctor.check import Problem
from flannel.tools.doctor.hops import ends, filters, losses
from flannel.tools.doctor.hops.filters import End
from flannel.tools.doctor.hops.tap import Tap, Trace
from flannel.tools.doctor.netfilter.host import Firewall
from flannel.tools.survey.node import NodeSurvey
from flannel.tools.survey.pods import Pod
from vxlan import links, lookups
from vxlan.netlink import Socket

_SECONDS = 1.2
_MOST_PEERS, _THREADS = 3, 64
_LOOK = "see what acts on it just after that: NAT rules, `tc filter show`, eBPF programs"
_LOOK_THERE = "run `pyflannel doctor --probe` here, and `pyflannel doctor` there"


class _Goal(NamedTuple):
    name: str
    end: End
    path: list[str]  # The links after the sender's bridge.
    host: Address | None = None  # Where the packet goes, if it leaves this node.
    must_answer: bool = True
    needs_nat: bool = False
    is_router: bool = False


def check(node: NodeSurvey) -> Iterator[Problem]:
    for config in node.configs:
        senders = [pod for pod in ends.attached(node, config) if _has_its_address(pod)]
        if not senders:
            raise FlannelError("no pod's network namespace can send a ping")
        rules = Firewall(config.network.version)
        yield from ends.together(_follow(node, config, senders, rules))


def trace_silent(paths: list[probe.Path]) -> None:
    """Ping the targets that did not answer `--probe` once more, and see how far the packets get."""
    if not (silent := [path for path in paths if not path.largest]):
        return
    with Tap() as tap:
        echoes = [tap.echo(path.target) for path in silent]
        answered = echo.exchange(echoes, _SECONDS)
        for path, sent in zip(silent, echoes, strict=True):
            if sent not in answered:
                loss = losses.explain(tap.trace(sent), path.links, path.host, path.target)
                path.account = loss.account
                path.is_lost_here = loss.is_here and (path.must_answer or not loss.has_left)


def _follow(
    node: NodeSurvey, config: NetConf, senders: list[Pod], rules: Firewall
) -> Iterator[tuple[Pod, Problem]]:
    own, subnet = node.underlay(config).address, node.subnet(config)
    senders = sorted(senders, key=lambda pod: not pod.has_default_route)
    plans: dict[Pod, list[_Goal]] = {}
    for pod in senders:
        here = own if pod.has_default_route else ends.gateway(subnet, pod.bridge)
        plans[pod] = [_Goal("this node", End(here), [])]
    for pod, other in pairwise(senders):
        end = _end(other)
        plans[pod].append(_Goal(str(other), end, [end.port]))
    plans[senders[0]] += _far_goals(node, config, senders[0])
    with Tap() as tap, ThreadPoolExecutor(_THREADS) as pool:
        echoes = {pod: [tap.echo(goal.end.address) for goal in plans[pod]] for pod in senders}
        for pod, answered in zip(senders, pool.map(_send, senders, echoes.values()), strict=True):
            for goal, sent in zip(plans[pod], echoes[pod], strict=True):
                if sent in answered:
                    name = "the next pod" if goal.end.port else goal.name
                    yield pod, Problem("ok", f"a ping from {{}} to {name} was answered")
                else:
                    yield pod, _unanswered(pod, goal, tap.trace(sent), rules)


def _far_goals(node: NodeSurvey, config: NetConf, sender: Pod) -> Iterator[_Goal]:
    own = node.underlay(config)
    for peer in ends.programmed(node, config)[:_MOST_PEERS]:
        way = probe.path_to(node, peer)
        end = End(way.target, way.links[0])
        yield _Goal(f"{way.peer} ({way.target})", end, way.links, way.host, way.must_answer)
    with Socket() as socket:
        router = ends.router(socket, config.network.version)
        if not router or router.is_link_local or not sender.has_default_route:
            return
        link = links.find(socket, lookups.route_to(socket, router).ifindex)
    name = link.name if link else own.name
    is_spared = any(router in each for each in config.nat_exceptions)
    needs_nat = node.env.ip_masq and not is_spared
    # A router need not answer pings. One that answers the node must answer what is masqueraded.
    answers = needs_nat and bool(echo.exchange([echo.Echo(router, 100)], _SECONDS / 2))
    yield _Goal(
        f"the router {router}",
        End(router, name),
        [name],
        router,
        answers,
        needs_nat,
        is_router=True,
    )


def _unanswered(pod: Pod, goal: _Goal, trace: Trace, rules: Firewall) -> Problem:
    sender, what = _end(pod), f"a ping from {{}} to {goal.name}"
    path = [sender.port, pod.bridge, *goal.path]
    loss = losses.explain(trace, path, goal.host, goal.end.address)
    last = trace.sightings[-1] if trace.sightings else None
    if last and last.is_answer and last.is_leaving and last.link == sender.port:
        return _lost_inside(pod, goal, what)
    if goal.end.port and last and last.is_leaving and last.link == goal.end.port:
        return Problem("not checked", f"{what} arrived, and that pod did not answer")
    if loss.has_left and goal.needs_nat and last and last.source == pod.address:
        cause = f"{what} left {last.link} with the pod's own address, and got no answer"
        remedy = "find the NAT or NOTRACK rule that comes before the masquerade"
        return Problem("fail" if goal.must_answer else "warn", cause, remedy)
    cause = f"{what} got no answer: {loss.account}"
    if not loss.is_here or (loss.has_left and not goal.must_answer):
        return _off_the_node(goal, loss, cause)
    if any(rules.may_isolate(str(end.address), end.port) for end in (sender, goal.end) if end.port):
        return Problem("not checked", f"{cause}; a NetworkPolicy may forbid it")
    is_ignored = not goal.path and _ignores_pings(pod.address.version)
    if is_ignored or filters.forbids_only_pings(rules, sender, goal.end):
        return Problem("not checked", f"{what}, since this node drops pings")
    doubts = (f"{chain} may drop it" for chain in filters.against_pings(rules, sender, goal.end))
    return Problem("fail", "; ".join([cause, *doubts]), _LOOK)


def _off_the_node(goal: _Goal, loss: losses.Loss, cause: str) -> Problem:
    if goal.is_router and loss.is_unresolved:
        return Problem("fail", cause, "correct the default route, or bring that router up")
    if goal.is_router and goal.must_answer:
        remedy = "the router answers the node itself: look at NAT rules that change the source"
        return Problem("fail", cause, remedy)
    if goal.must_answer or loss.is_unresolved or loss.is_here:
        return Problem("warn", cause, _LOOK_THERE)
    return Problem("not checked", cause, "it need not answer pings")


def _lost_inside(pod: Pod, goal: _Goal, what: str) -> Problem:
    """Not a failure in itself: Kata's VM, for one, takes every packet from the pod's link."""
    assert pod.inner is not None
    with pod.entered():
        rules = Firewall(pod.address.version)
    if blocks := filters.against_all(
        rules, End(pod.address), End(goal.end.address, pod.inner.name)
    ):
        chain, fate = next(iter(blocks.items()))
        cause = f"inside {{}}, {chain} drops every answer: {fate.rule}"
        return Problem("fail", cause, "find what put that rule in the pod, or delete the pod")
    cause = f"the answer to {what} was handed to the pod, and lost inside it"
    return Problem("warn", cause, "look at the pod's own firewall rules and routes")


def _send(pod: Pod, echoes: list[echo.Echo]) -> dict[echo.Echo, float]:
    with pod.entered():
        return echo.exchange(echoes, _SECONDS)


def _end(pod: Pod) -> End:
    return End(pod.address, pod.bridge, pod.veth.name if pod.veth else "")


def _has_its_address(pod: Pod) -> bool:
    if not pod.namespace or not pod.veth:
        return False
    with Socket() as socket:
        return pod.address in links.held_addresses(socket, pod.veth.peer_namespace)


def _ignores_pings(version: int) -> bool:
    setting = "ipv4/icmp_echo_ignore_all" if version == 4 else "ipv6/icmp/echo_ignore_all"
    return files.read(f"/proc/sys/net/{setting}") == b"1\n"
