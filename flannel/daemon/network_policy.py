"""NetworkPolicy, as flanneld's flags ask for it."""

import argparse
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from flannel.daemon.lifecycle import Daemon
from flannel.policy import switch


def if_asked(given: argparse.Namespace, node: str, daemon: Daemon) -> AbstractContextManager[None]:
    """Enter this before subnet.env is written, so that no pod starts without its rules."""
    if not given.network_policy:
        return nullcontext()
    from flannel.clients.kubeconfig import connect

    api = connect(given.network_policy_kubeconfig or given.kubeconfig_file, given.kube_api_url)
    report = partial(daemon.report, "policy")
    return switch.enforcing(switch.FLANNELD, api, node, given.subnet_file, daemon.fail, report)


def turn_off(given: argparse.Namespace) -> None:
    switch.turn_off_if_left_by(switch.FLANNELD, given.subnet_file)
