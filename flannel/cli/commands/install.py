"""pyflannel install, and uninstall."""

import argparse
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from flannel.cli.commands import Commands, config
from flannel.cli.terminal import note, plain
from flannel.errors import SetupError
from flannel.tools.install import Step, exposure

if TYPE_CHECKING:
    from flannel.tools.install.ledger import Ledger

_IS_WINDOWS = sys.platform == "win32"


def register(commands: Commands) -> None:
    install = commands.add(
        "install",
        _install,
        "set this node up, or upgrade it; safe to repeat, and while pods are starting",
        "--preset=kubeadm --dry-run",
        "--kubeconfig=/etc/flannel/kubeconfig --service-cidr=10.96.0.0/12 -- --healthz-port=8081",
        r"--kube-proxy=C:\k\kube-proxy.exe",
        "--plugins-only --bin-dir=/opt/cni/bin",
        "--preset=edge --nodes-file=/etc/kube-flannel/nodes.yaml",
        "--rollback",
    )
    install.add_argument("daemon_flags", nargs="*", metavar="-- FLAG", help="more, for flanneld")
    part = install.add_mutually_exclusive_group()
    part.add_argument("--plugins-only", action="store_true", help="place only the launchers")
    part.add_argument("--no-service", action="store_true", help="flanneld is run some other way")
    part.add_argument("--rollback", action="store_true", help="go back to the version before")
    text = "forget the flags of earlier installs, which otherwise still apply"
    install.add_argument("--reset", action="store_true", help=text)
    text = "give the launchers a copy of Python, for a host that has none; on Windows, always"
    install.add_argument("--with-python", action="store_true", help=text)
    install.add_argument("--no-firewall", action="store_true", help="do not open UDP 4789")
    text = "with --plugins-only: that of the flanneld or server that is to answer them"
    install.add_argument("--subnet-file", metavar="PATH", help=text)
    text = "on Windows: run this kube-proxy.exe as a service; later installs keep it"
    install.add_argument("--kube-proxy", metavar="EXE", help=text)
    text = "kube-proxy's credentials (default: flanneld's)"
    install.add_argument("--kube-proxy-kubeconfig", metavar="PATH", help=text)
    policy = install.add_mutually_exclusive_group()
    text = "enforce NetworkPolicy, with these credentials (default: flanneld's)"
    policy.add_argument("--network-policy", nargs="?", const="", metavar="KUBECONFIG", help=text)
    policy.add_argument("--no-network-policy", action="store_true", help="stop enforcing it")
    config.add_arguments(install)

    summary = "remove what install made, and put back what it replaced"
    uninstall = commands.add("uninstall", _uninstall, summary, "--dry-run", "--keep-network")
    pods = uninstall.add_mutually_exclusive_group()
    text = "leave the devices, rules and addresses, and so the pods, to another flannel"
    pods.add_argument("--keep-network", action="store_true", help=text)
    pods.add_argument("--force", action="store_true", help="cut off the pods that are attached")
    uninstall.add_argument("--bin-dir", metavar="DIR", help="the runtime's plugin directory")
    for each in (install, uninstall):
        each.add_argument("--dry-run", action="store_true", help="only list the steps")


def _install(options: argparse.Namespace) -> int:
    from flannel.cli.commands import install_options
    from flannel.tools.install import network_policy, plan

    policy = network_policy.daemon_flags(
        options.network_policy, turns_off=options.no_network_policy
    )
    options.daemon_flags = [*policy, *options.daemon_flags]
    if options.daemon_flags and (options.plugins_only or options.no_service or options.rollback):
        flag = options.daemon_flags[0].partition("=")[0]
        raise SetupError(f"{flag} is for a service that this would not set up")
    if options.subnet_file and not options.plugins_only:
        raise SetupError("--subnet-file is for --plugins-only; the presets use the default path")
    if options.reset and (options.plugins_only or options.rollback):
        raise SetupError("--reset is for an install that writes the configs")
    if options.rollback:
        install_options.check_kube_proxy_is_ours(options)
        install_options.refuse_settings(options)
        ledger = _installed(options)
        _carry_out(ledger, plan.steps(ledger, plan.previous(ledger)), options)
        return 0
    ledger = _ledger(options)
    given, forgotten = install_options.recall(options, ledger)
    install_options.check_kube_proxy_is_ours(options)
    wanted = install_options.wanted(options, ledger, forgotten)._replace(given=given)
    _carry_out(ledger, plan.steps(ledger, wanted), options)
    if not _IS_WINDOWS:
        for cause in exposure.writable_by_anyone([wanted.bin_dir or ledger.bin_dir]):
            note(plain(f"{cause}; {exposure.REMEDY}"))
    if not (options.plugins_only or options.no_service or options.dry_run):
        note("next: `pyflannel wait`, and then `pyflannel doctor`")
    return 0


def _ledger(options: argparse.Namespace) -> "Ledger":
    from flannel.cli.commands import install_options
    from flannel.tools.install.ledger import Ledger

    if options.bin_dir:
        return Ledger.load(options.bin_dir)
    if not (options.preset or options.nodes_file) and (found := _installed(options)).given:
        return found
    usual = config.preset(options).on(windows=_IS_WINDOWS).bin_dir
    return Ledger.first_of([*install_options.plugin_directories(options), usual])


def _uninstall(options: argparse.Namespace) -> int:
    ledger = _installed(options)
    _carry_out(ledger, _removal(options, ledger), options)
    if ledger.replaced.is_dir() and not options.dry_run:
        note(f"{ledger.replaced} still has the files that were replaced and not put back")
    return 0


def _removal(options: argparse.Namespace, ledger: "Ledger") -> Iterator[Step]:
    from flannel.tools.install import removal

    if sys.platform == "win32":  # First, or it would make its endpoints again.
        from flannel.tools.install import kube_proxy

        yield from kube_proxy.removal(ledger)
    how = {"keeps_network": options.keep_network, "is_forced": options.force}
    yield from removal.steps(ledger, options.client, **how)


def _installed(options: argparse.Namespace) -> "Ledger":
    from flannel.tools.config import containerd
    from flannel.tools.install import launchers
    from flannel.tools.install.ledger import Ledger

    if options.bin_dir:
        return Ledger.load(options.bin_dir)
    bin_dirs = launchers.usual_directories()
    try:
        if runtime := containerd.of_this_host(windows=_IS_WINDOWS):
            bin_dirs = [*runtime.bin_dirs, *bin_dirs]
    except SetupError as error:
        note(plain(f"looking only in the usual directories: {error}"))
    return Ledger.first_of(bin_dirs)


def _carry_out(ledger: "Ledger", plan: Iterable[Step], options: argparse.Namespace) -> None:
    steps = list(plan)  # Whole, so that whatever is refused is refused before any change.
    if options.dry_run or not steps:
        listed = "\n".join(f"would {plain(step.text)}" for step in steps)
        print(listed or f"nothing to do in {ledger.bin_dir}")
        return
    umask = os.umask(0o022)  # Also for what Python itself writes, when it compiles the copy.
    try:
        with ledger.locked():
            for step in steps:
                print(plain(step.text), flush=True)
                step.do()
    finally:
        os.umask(umask)
