"""The metrics that are read from files and from the kernel at each scrape."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate

from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from cni import call_counts, files, saved_config, subnet_env
from cni.config import Address, Prefix
from cni.errors import CniError
from cni.ipam import known_stores, ranges
from cni.ipam.known_stores import Location
from cni.ipam.ranges import Range
from cni.ipam.store import Store
from flannel.daemon.peer_probe import RESULTS, PeerProbe
from flannel.model.netconf import NetConf
from flannel.model.options import Options


class Calls(Collector):
    def __init__(self, subnet_file: str) -> None:
        self._path = call_counts.path_beside(subnet_file)
        with suppress(OSError):  # Each scrape tries again.
            call_counts.start(self._path)

    def collect(self) -> Iterator[Metric]:
        calls = HistogramMetricFamily(
            "flannel_cni_call_seconds", "The plugins' calls.", labels=["command", "result"]
        )
        bounds = list(map(floatToGoString, call_counts.BUCKETS))
        with suppress(OSError):
            call_counts.start(self._path)
            for each in call_counts.read(self._path):
                buckets = list(zip(bounds, accumulate(each.calls), strict=True))
                calls.add_metric([each.command, each.result], buckets, each.seconds)
        yield calls


class Addresses(Collector):
    """The stores in --ipam-dir, and those elsewhere that ADDs have named."""

    def __init__(self, options: Options) -> None:
        self._subnet_file, self._directory = options.subnet_file, os.path.abspath(options.ipam_dir)

    def collect(self) -> Iterator[Metric]:
        in_use = GaugeMetricFamily(
            "flannel_addresses_in_use", "host-local's reservations.", labels=["network"]
        )
        available = GaugeMetricFamily(
            "flannel_addresses_available",
            "Addresses of this node's subnet that pods can still get.",
            labels=["network", "family"],
        )
        subnets: list[Prefix] = []
        with suppress(OSError, CniError):
            subnets = subnet_env.load(self._subnet_file).subnets
        with suppress(OSError):
            for network, location in self._locations().items():
                reserved = set(Store(location.store).owners())
                in_use.add_metric([network], len(reserved))
                for subnet in subnets:
                    if spans := _ranges(location, subnet, reserved):
                        free = sum(_free(span, reserved) for span in spans)
                        available.add_metric([network, f"ipv{subnet.version}"], free)
        yield from (in_use, available)

    def _locations(self) -> dict[str, Location]:
        every = [Location(name, self._directory, "") for name in files.names_in(self._directory)]
        every += sorted(known_stores.read(self._subnet_file))
        return {each.network: each for each in every if os.path.isdir(each.store)}


class Tunnel(Collector):
    """What the probes of peers show, and whom the tunnel's filter has refused."""

    def __init__(self, probe: PeerProbe, configs: list[NetConf]) -> None:
        self._probe = probe
        self._devices = [device for each in configs for device in each.linux_devices()]

    def collect(self) -> Iterator[Metric]:
        probed = GaugeMetricFamily("flannel_probed_peers", "The sample.", labels=["result"])
        silent = GaugeMetricFamily(
            "flannel_silent_peer",
            "A peer that fails its probe.",
            labels=["peer", "family", "result"],
        )
        results = self._probe.results
        counts = Counter(results.values())
        for result in RESULTS:
            probed.add_metric([result], counts[result])
        for (node, version), result in results.items():
            if result in ("blocked", "unreachable"):
                silent.add_metric([node, f"ipv{version}", result], 1)
        yield from (probed, silent)
        if sys.platform == "linux" and self._devices:
            from vxlan.firewall.tunnel_filter import TunnelFilter

            with suppress(OSError):
                yield GaugeMetricFamily(
                    "flannel_tunnel_refused_senders",
                    "Addresses whose VXLAN packets were dropped lately.",
                    sum(len(TunnelFilter(device).refused()) for device in self._devices),
                )


def _ranges(location: Location, subnet: Prefix, reserved: set[Address]) -> list[Range]:
    """A pod's saved config has the ranges. No range is returned for another program's network."""
    directory = location.saved_directory or saved_config.DEFAULT_DIRECTORY
    for name in files.names_in(directory):
        with suppress(OSError, CniError):
            record = saved_config.load_record(os.path.join(directory, name))
            if record["name"].value == location.network:
                spans = (span for each in ranges.parse(record) for span in each.ranges)
                if found := [span for span in spans if span.subnet == subnet]:
                    return found
    if location.saved_directory or any(address in subnet for address in reserved):
        return [Range(subnet, subnet[1], subnet[-2 if subnet.version == 4 else -1], subnet[1])]
    return []


def _free(span: Range, reserved: set[Address]) -> int:
    taken = sum(map(span.holds, {span.gateway, *reserved}))
    return int(span.last) - int(span.first) + 1 - taken
