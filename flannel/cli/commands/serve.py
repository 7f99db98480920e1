"""pyflannel serve."""

import argparse
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

from flannel.cli import end_on_signals
from flannel.cli.commands import Commands, add_subnet_file
from flannel.daemon import logs
from flannel.errors import SetupError


def register(commands: Commands) -> None:
    summary = "answer the launchers' plugin calls, where flanneld --serve-cni does not"
    example = "--network-policy --kubeconfig=/etc/flannel/policy.conf --node-name=node1"
    serve = commands.add("serve", _serve, summary, "", example)
    add_subnet_file(serve)
    text = "also enforce NetworkPolicy, as beside Go's flanneld"
    serve.add_argument("--network-policy", action="store_true", help=text)
    text = "for --network-policy (default: the pod's service account)"
    serve.add_argument("--kubeconfig", "--kubeconfig-file", metavar="PATH", help=text)
    text = "for --network-policy: this machine's Node (default: NODE_NAME)"
    serve.add_argument("--node-name", metavar="NAME", help=text)


def _serve(options: argparse.Namespace) -> int:
    from cni.resident.server import serving
    from flannel.build import build_id

    logs.start(None, "text")
    end_on_signals()
    failures: list[BaseException] = []
    with (
        suppress(KeyboardInterrupt),
        _policy(options, failures.append),
        serving(options.subnet_file, build_id()),
    ):
        while not failures:
            time.sleep(0.5)
        raise failures[0]
    return 0


def _policy(
    options: argparse.Namespace, on_failure: Callable[[BaseException], None]
) -> AbstractContextManager[None]:
    from flannel.policy import switch

    if not options.network_policy:
        if options.kubeconfig or options.node_name:
            raise SetupError("--kubeconfig and --node-name are for --network-policy")
        switch.turn_off_if_left_by(switch.SERVE, options.subnet_file, options.client)
        return nullcontext()
    from flannel.clients.kubeconfig import connect

    if not (node := options.node_name or os.environ.get("NODE_NAME")):
        raise SetupError("--network-policy needs this machine's Node: set --node-name or NODE_NAME")
    api = connect(options.kubeconfig)
    return switch.enforcing(
        switch.SERVE, api, node, options.subnet_file, on_failure, client=options.client
    )
