"""The daemon's Prometheus metrics."""

from collections.abc import Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from flannel.build import VERSION, build_id
from flannel.daemon import collectors
from flannel.model.faults import FaultKind
from flannel.model.options import Options

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)


class Metrics:
    """Every metric of one daemon, in a registry of its own."""

    def __init__(self, options: Options) -> None:
        self.registry = registry = CollectorRegistry()
        self._peers = Gauge("flannel_peers", "Other nodes.", ["state"], registry=registry)
        self._faults = Gauge("flannel_peer_faults", "Faulty peers.", ["kind"], registry=registry)
        self.ready = Gauge("flannel_ready", "Whether /readyz succeeds.", registry=registry)
        self.passes = Histogram(
            "flannel_reconcile_seconds", "Passes.", registry=registry, buckets=_BUCKETS
        )
        self.repairs = Counter(
            "flannel_repairs", "Writes to the OS that no lease change caused.", registry=registry
        )
        self.errors = Counter("flannel_errors", "Failed attempts.", ["source"], registry=registry)
        self._hns_calls = Histogram(
            "flannel_hns_call_seconds",
            "HNS calls.",
            ["function"],
            registry=registry,
            buckets=_BUCKETS,
        )
        for source in ("store", "reconcile"):
            self.errors.labels(source)
        self._leaked = Gauge("flannel_addresses_leaked", "Held by dead pods.", registry=registry)
        self._freed = Counter("flannel_addresses_freed", "By the sweep.", registry=registry)
        self._freed_so_far = 0
        self._lost = Gauge("flannel_lost_pods", "Pods with no interface.", registry=registry)
        build = Gauge("flannel_build_info", "Always 1.", ["version", "build"], registry=registry)
        build.labels(VERSION, build_id()).set(1)
        registry.register(collectors.Addresses(options))
        registry.register(collectors.Calls(options.subnet_file))
        ProcessCollector(registry=registry)

    def count_peers(self, peers: Mapping[str, Any]) -> None:
        for state in ("programmed", "pending", "faulty"):
            self._peers.labels(state).set(peers[state])
        for kind in FaultKind:
            self._faults.labels(kind.value).set(peers["faultCounts"].get(kind.value, 0))

    def count_dead_pods(self, status: Mapping[str, Any]) -> None:
        if sweep := status.get("sweep"):
            self._leaked.set(sweep["leaked"])
            self._lost.set(sweep["lost"])
            self._freed.inc(sweep["freed"] - self._freed_so_far)
            self._freed_so_far = sweep["freed"]

    def time_hns_call(self, function: str, seconds: float) -> None:
        self._hns_calls.labels(function).observe(seconds)
