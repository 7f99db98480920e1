"""The checks that depend on the backend. Each backend's module here names its class `CHECKS`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flannel.backends.interface import backend_module
from flannel.model.netconf import NetConf
from flannel.tools.doctor.backends.base import BackendChecks
from flannel.tools.doctor.check import Problem
from flannel.tools.survey.node import NodeSurvey

_Find = Callable[[BackendChecks[Any]], Iterable[Problem]]


def checks_of(node: NodeSurvey, config: NetConf) -> BackendChecks[Any]:
    checks: BackendChecks[Any] = backend_module(__name__, config).CHECKS(node, config)
    return checks


def in_each_family(find: _Find) -> Callable[[NodeSurvey], Iterable[Problem]]:
    def run(node: NodeSurvey) -> Iterator[Problem]:
        for config in node.configs:
            yield from find(checks_of(node, config))

    return run


def in_first_family(find: _Find) -> Callable[[NodeSurvey], Iterable[Problem]]:
    return lambda node: find(checks_of(node, node.configs[0]))
