"""pyflannel wait, and the commands for kube-proxy, which follow it."""

import argparse
import sys
import threading
from contextlib import suppress

from cni import files
from cni.ipam import store
from flannel.cli import end_on_signals
from flannel.cli.commands import Commands, add_path, add_subnet_file, on_windows, seconds
from flannel.cli.terminal import note
from flannel.errors import FlannelError
from flannel.tools import kube_proxy, kube_proxy_service, readiness


def register(commands: Commands) -> None:
    wait = commands.add("wait", _wait, "block until pods can attach on this node", "--timeout=300")
    wait.add_argument(
        "--timeout", type=seconds, default=0, metavar="SECONDS", help="exit with 1 after this long"
    )
    summary = "print kube-proxy's configuration for this Windows node, or update a file of it"
    example = r"--update=C:\k\kube-proxy.yaml"
    proxy = commands.add("kube-proxy-config", _kube_proxy, summary, example)
    to_file = proxy.add_mutually_exclusive_group()
    to_file.add_argument("--update", metavar="FILE", help="set the keys in this file instead")
    to_file.add_argument("--output", metavar="FILE", help="write it to this file instead")
    text = "turn DSR on, as for NetworkPolicy, even if this node does not enforce that yet"
    proxy.add_argument("--dsr", action="store_true", help=text)
    summary = "run kube-proxy on this Windows node, from the moment that the network is ready"
    example = r"C:\k\kube-proxy.exe --config=C:\k\kube-proxy.yaml"
    run = commands.add("run-kube-proxy", _run_kube_proxy, summary, example)
    run.add_argument("program", metavar="EXE", help="kube-proxy.exe")
    text = "its config, which gets the network's name and the source VIP in a copy"
    run.add_argument("--config", required=True, metavar="FILE", help=text)
    run.add_argument("--run-service", action="store_true", help="for the service manager's use")
    for each in (proxy, run):
        add_path(each, "--ipam-dir", store.DEFAULT_DIRECTORY, "host-local's dataDir")
    for each in (wait, proxy, run):
        add_subnet_file(each)
        each.add_argument("--network-name", metavar="NAME", help="default: the lease's HNS network")


def _wait(options: argparse.Namespace) -> int:
    from flannel.tools import live_daemon

    def probe() -> readiness.Ready:
        found = readiness.check(options.subnet_file, options.client, options.network_name)
        live_daemon.require(options.subnet_file, windows=options.client is not None)
        return found

    ready = readiness.wait(probe, options.timeout, lambda reason: note(f"waiting: {reason}"))
    print(f"ready: {ready.subnet}" + (f" on {ready.network.name}" if ready.network else ""))
    return 0


def _kube_proxy(options: argparse.Namespace) -> int:
    client = on_windows(options, "kube-proxy-config")
    try:
        ready = readiness.check(options.subnet_file, client, options.network_name)
    except FlannelError as error:
        raise FlannelError(f"{error}. Run `pyflannel wait` first.") from error
    winkernel = kube_proxy.settings(
        ready, client, options.ipam_dir, options.subnet_file, dsr=options.dsr
    )
    settings = kube_proxy.keys(winkernel)
    if options.output:
        files.replace(options.output, kube_proxy.render(settings).encode(), 0o644)
        print(f"wrote {options.output}")
    elif not options.update:
        print(kube_proxy.render(settings), end="")
    elif changes := kube_proxy.update(options.update, settings):
        print(f"set {', '.join(changes)}")
        print(f"updated {options.update}; restart kube-proxy if it is running")
    else:
        print(f"{options.update} is up to date")
    return 0


def _run_kube_proxy(options: argparse.Namespace) -> int:
    from flannel.daemon import logs

    client = on_windows(options, "run-kube-proxy")
    paths = (options.program, options.config, options.subnet_file, options.ipam_dir)
    supervisor = kube_proxy_service.Supervisor(
        kube_proxy_service.Paths(*paths), client, options.network_name
    )
    logs.start(kube_proxy_service.LOG if options.run_service else None, "text")
    if sys.platform == "win32" and options.run_service:
        from flannel.daemon import service

        service.run(supervisor.serve, kube_proxy_service.NAME)
    else:
        end_on_signals()
        with suppress(KeyboardInterrupt):
            supervisor.serve(threading.Event())
    return 0
