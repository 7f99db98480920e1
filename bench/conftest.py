import time

import pytest
from tabulate import tabulate

from tests.conftest import client, cluster, lan, launchers, make_host, node, running_cluster, sim

__all__ = ["client", "cluster", "lan", "launchers", "make_host", "node", "running_cluster", "sim"]

_ROWS = pytest.StashKey[list]()


@pytest.fixture
def report(request):
    """Adds a row to the table of ratios. A target that is missed is shown, and fails nothing."""

    def add(what, ours, baseline, target=None, unit="ms"):
        scale = 1000 if unit == "ms" else 1
        shown = [f"{scale * figure:,.{int(unit == 'ms')}f} {unit}" for figure in (ours, baseline)]
        ratio = ours / baseline
        verdict = "" if target is None else "met" if ratio <= target else "MISSED"
        row = [what, *shown, f"{ratio:.2f}x", f"{target}x" if target else "", verdict]
        request.config.stash.setdefault(_ROWS, []).append(row)

    return add


@pytest.fixture
def paired(benchmark):
    """Times ours and the baseline in turn, so that both meet the same load.

    Each is a function that prepares a round, and returns the function to time.
    """

    def run(ours, baseline, rounds):
        times = [], []

        def timed(work, side):
            began = time.perf_counter()
            work()
            times[side].append(time.perf_counter() - began)

        def setup():
            timed(baseline(), 1)
            return [ours(), 0], {}

        benchmark.pedantic(timed, setup=setup, rounds=rounds, warmup_rounds=int(rounds > 1))
        return [each[-rounds:] for each in times]

    return run


def pytest_terminal_summary(terminalreporter, config):
    if rows := config.stash.get(_ROWS, []):
        once = config.getoption("benchmark_disable")
        terminalreporter.section("ratios" + " (of one round each, so mostly noise)" * once)
        headers = ["", "ours", "baseline", "ratio", "target", ""]
        terminalreporter.line(tabulate(rows, headers, colalign=["left", *["right"] * 4, "left"]))
