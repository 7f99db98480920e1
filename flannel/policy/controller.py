"""Keeps an enforcer in step with the cluster, and lets ADD wait for its pod's rules."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from cni import subnet_env
from cni.config import Prefix
from cni.errors import CniError
from flannel.clients import workers
from flannel.clients.kubernetes import KubernetesClient
from flannel.clients.retries import Retries
from flannel.errors import TRANSIENT_ERRORS, FlannelError
from flannel.policy import addresses
from flannel.policy.compiler import Compiler
from flannel.policy.interface import Enforcer
from flannel.policy.model import OPEN, Wanted
from flannel.policy.records import Record, Records
from flannel.policy.sources import Sources

log = logging.getLogger(__name__)

STARTING = "starting: waiting for the first list of Pods, Namespaces and NetworkPolicies"
WATCH_LAG_SECONDS = 5.0  # How long an ADD waits for its Pod to come through the watch.
_TICK_SECONDS = 1.0
_SECONDS_BETWEEN_PASSES = 0.05  # A burst of changes becomes one write.


class Controller:
    """Writes nothing until it knows the whole cluster, so a restart keeps the rules it finds."""

    def __init__(
        self,
        api: KubernetesClient,
        node: str,
        subnet_file: str,
        enforcer: Enforcer,
        on_problem: Callable[[str], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._node, self._subnet_file, self._enforcer = node, subnet_file, enforcer
        self._on_problem = on_problem
        self._has_news, self._is_stopped = threading.Event(), threading.Event()
        self._taken_in = threading.Condition()  # Its lock covers all that follows.
        self._sources = Sources(api, self._has_news.set)
        self._compiler, self._records = Compiler(node), Records(subnet_file)
        self._subnets: Sequence[Prefix] = ()
        self._thread = workers.Worker("policy", self._run, on_failure=on_failure)

    def start(self) -> None:
        with suppress(*TRANSIENT_ERRORS):
            self._enforcer.has_link_moved()  # Its first look, before the daemon makes a network.
        self._sources.start()
        self._thread.start()

    def stop(self) -> None:
        self._is_stopped.set()
        self._has_news.set()
        self._sources.stop()
        self._thread.join(WATCH_LAG_SECONDS)
        if not self._thread.is_alive():  # One that hangs may hold the lock.
            with self._taken_in:
                self._taken_in.notify_all()

    def admit(self, name: str, record: Record) -> bool:
        """Put a new pod's rules in place, or raise. Return whether a policy isolates the pod."""
        deadline = time.monotonic() + WATCH_LAG_SECONDS
        with self._taken_in:
            self._read_subnets()
            spans = [addresses.span(subnet) for subnet in self._subnets]
            ours = tuple(each for each in record.addresses if addresses.holds(spans, each))
            if spans and record.addresses and not ours:
                return False  # An interface on another network.
            record = Record(record.pod, record.uid, ours)
            self._take_in()
            while obstacle := self._obstacle(record):
                if (
                    self._is_stopped.is_set()
                    or not self._taken_in.wait(deadline - time.monotonic())
                    or time.monotonic() > deadline
                ):
                    raise FlannelError(obstacle)
            if not ours:
                return bool(record.pod) and self._compiler.isolation(record.pod) != OPEN
            self._records.put(name, record)
            self._take_in()
            wanted = self._wanted()
            if not self._enforcer.admit(wanted, ours):
                self._has_news.set()
            return any(wanted.pods[each] != OPEN for each in ours)

    def _obstacle(self, record: Record) -> str:
        sources, pod = self._sources, self._sources.pods.known.get(record.pod)
        if self._is_stopped.is_set():
            return "the enforcer is stopping"
        if waiting := self._waiting_for():
            return waiting
        if sources.are_out_of_step:
            return sources.problem or "the NetworkPolicies are being listed again"
        if not record.pod:
            return ""
        if not pod or not record.is_of(pod) or not pod.node:
            return sources.problem or f"the API server has not shown the Pod {record.pod} yet"
        if pod.node != self._node:
            return f"the Pod {record.pod} is on the node {pod.node}, and this node is {self._node}"
        if not pod.is_on_pod_network:
            return f"the Pod {record.pod} has finished, or is on the host's network"
        return ""

    def _waiting_for(self) -> str:
        if not self._sources.are_listed:
            return self._sources.problem or STARTING
        return "" if self._subnets else f"starting: waiting for {self._subnet_file}"

    def _run(self) -> None:
        retries, reported, next_tick, has_been_ready = Retries(), None, 0.0, False
        while not self._is_stopped.is_set():
            self._has_news.clear()
            self._sources.check()  # No retry would bring back a watch's thread.
            if is_tick := time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _TICK_SECONDS
            pause = _SECONDS_BETWEEN_PASSES
            try:
                with self._taken_in:
                    self._pass(is_full=is_tick or bool(retries.problem) or not has_been_ready)
                retries.succeeded()
            except Exception as error:
                if not isinstance(error, TRANSIENT_ERRORS) and str(error) != retries.problem:
                    log.exception("NetworkPolicy met an internal error")
                pause = retries.failed(error)
                self._has_news.set()
            problem = self._sources.problem or retries.problem or self._waiting_for()
            if problem != reported:
                self._on_problem(reported := problem)
            if not problem and not has_been_ready:
                log.info("enforcing NetworkPolicy")
                has_been_ready = True
            if not self._is_stopped.wait(pause):
                self._has_news.wait(next_tick - time.monotonic())

    def _pass(self, *, is_full: bool) -> None:
        if is_full:
            self._read_subnets()
            self._records.forget_deleted()
            if self._enforcer.has_link_moved():
                self._sources.start()
        self._take_in()
        if self._waiting_for():
            return
        if is_full:
            self._enforcer.audit()
        self._enforcer.apply(self._wanted())
        if is_full:
            self._enforcer.check()

    def _take_in(self) -> None:
        sources = self._sources
        namespaces, policies = sources.namespaces.take(), sources.policies.take()
        pods, attached = sources.pods.take(), {}
        try:
            if sources.pods.is_listed:
                attached = self._records.attached(sources.pods.known)
        finally:  # What was taken is not offered again.
            self._compiler.update(pods, namespaces, policies, attached)
            self._taken_in.notify_all()

    def _wanted(self) -> Wanted:
        wanted = self._compiler.wanted(self._subnets)
        others = dict.fromkeys(self._records.of_other_containers(), OPEN)
        return wanted._replace(pods={**others, **wanted.pods})

    def _read_subnets(self) -> None:
        with suppress(OSError, CniError):  # The last that we read is better than none.
            self._subnets = subnet_env.load(self._subnet_file).subnets
