"""What runs beside the loop for operators: the probe of peers, and the report of health."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from flannel.daemon import reporter
from flannel.daemon.family import Family
from flannel.daemon.health import Health
from flannel.model.options import Options
from flannel.stores.interface import Store

log = logging.getLogger(__name__)


@contextmanager
def monitoring(
    store: Store, node: str, families: list[Family], options: Options, health: Health
) -> Iterator[None]:
    configs = [family.config for family in families]
    with ExitStack() as stack:
        if health.metrics:
            from flannel.daemon.collectors import Tunnel
            from flannel.daemon.peer_probe import PeerProbe

            probe = PeerProbe([family.table for family in families], health.note_tunnel)
            health.metrics.registry.register(Tunnel(probe, configs))
            stack.enter_context(probe.running(health.fail))
        if options.report_status and type(store).report is Store.report:
            log.warning("--report-status has no effect: this store has no place for a report")
        elif options.report_status:
            stack.enter_context(reporter.reporting(partial(store.report, node), health, configs))
        yield
