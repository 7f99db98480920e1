"""What `pyflannel status` shows: the daemon's document, with the peers and pods as they are now."""

from collections.abc import Callable
from typing import Any

from flannel.errors import TRANSIENT_ERRORS
from flannel.model import settings
from flannel.tools.survey import own_entry, peers
from flannel.tools.survey.addresses import Addresses
from flannel.tools.survey.facts import if_known
from flannel.tools.survey.node import NodeSurvey


def report(node: NodeSurvey) -> dict[str, Any]:
    """`unknown` says what could not be found out, and why."""
    daemon, unknown = node.daemon, {}

    def attempt(what: str, find: Callable[[], Any]) -> Any:
        try:
            return find()
        except TRANSIENT_ERRORS as error:
            unknown[what] = str(error)
            return None

    attempt("leases", lambda: node.leases)
    found = {
        "lease": attempt("lease", lambda: _lease(node)),
        "netConf": attempt("backend", lambda: settings.net_conf(node.configs)),
        "peerList": attempt("peers", lambda: [each.to_json() for each in peers.of(node)]),
        "pods": attempt("pods", lambda: _pods(node)),
    }
    state = {"running": daemon.is_running, "ready": daemon.is_ready, "error": daemon.error}
    if (entry := if_known(lambda: own_entry.mismatch(node))) and entry.is_sure:
        state |= {"ready": False, "error": entry.text}
    return daemon.document | state | found | {"unknown": unknown}


def _lease(node: NodeSurvey) -> dict[str, Any]:
    subnets, underlay = [node.subnet(each) for each in node.configs], node.underlay(node.configs[0])
    return {
        "node": if_known(lambda: node.name),
        "subnets": list(map(str, subnets)),
        "interface": underlay.name,
        "address": str(underlay.address),
        "publicIP": str(underlay.public_ip),
    }


def _pods(node: NodeSurvey) -> list[dict[str, Any]]:
    return [each.to_json() for each in Addresses(node).listed() if each.state == "live"]
