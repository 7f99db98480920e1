"""The daemon's Prometheus metrics."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from cni.ipam.store import Store
from flannel.model.faults import FaultKind

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)


class Metrics:
    """Every metric of one daemon, in a registry of its own."""

    def __init__(self, ipam_directory: str) -> None:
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
        registry.register(_Addresses(ipam_directory))
        ProcessCollector(registry=registry)

    def count_peers(self, peers: Mapping[str, Any]) -> None:
        for state in ("programmed", "pending", "faulty"):
            self._peers.labels(state).set(peers[state])
        for kind in FaultKind:
            self._faults.labels(kind.value).set(peers["faultCounts"].get(kind.value, 0))

    def time_hns_call(self, function: str, seconds: float) -> None:
        self._hns_calls.labels(function).observe(seconds)


class _Addresses(Collector):
    def __init__(self, directory: str) -> None:
        self._directory = directory

    def collect(self) -> Iterator[GaugeMetricFamily]:
        in_use = GaugeMetricFamily(
            "flannel_addresses_in_use", "host-local's reservations.", labels=["network"]
        )
        with suppress(OSError):
            for entry in os.scandir(self._directory):
                if entry.is_dir():
                    in_use.add_metric([entry.name], len(Store(entry.path).owners()))
        yield in_use
