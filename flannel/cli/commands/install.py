"""pyflannel install, and uninstall."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from cni import subnet_env
from flannel.cli.commands import Commands, config
from flannel.cli.terminal import note, plain
from flannel.errors import SetupError
from flannel.tools.config.presets import PRESETS
from flannel.tools.install import HOME, Step

if TYPE_CHECKING:
    from flannel.tools.install.ledger import Ledger
    from flannel.tools.install.plan import Wanted

_IS_WINDOWS = sys.platform == "win32"


def register(commands: Commands) -> None:
    install = commands.add(
        "install",
        _install,
        "set this node up, or upgrade it; safe to repeat, and while pods are starting",
        "--preset=kubeadm --dry-run",
        "--kubeconfig=/etc/flannel/kubeconfig --service-cidr=10.96.0.0/12 -- --healthz-port=8081",
        "--plugins-only --bin-dir=/opt/cni/bin",
        "--rollback",
    )
    install.add_argument("daemon_flags", nargs="*", metavar="-- FLAG", help="more, for flanneld")
    part = install.add_mutually_exclusive_group()
    part.add_argument("--plugins-only", action="store_true", help="place only the launchers")
    part.add_argument("--no-service", action="store_true", help="flanneld is run some other way")
    part.add_argument("--rollback", action="store_true", help="go back to the version before")
    text = "give the launchers a copy of Python, for a host that has none; on Windows, always"
    install.add_argument("--with-python", action="store_true", help=text)
    install.add_argument("--no-firewall", action="store_true", help="do not open UDP 4789")
    text = "with --plugins-only: that of the flanneld or server that is to answer them"
    install.add_argument("--subnet-file", metavar="PATH", help=text)
    config.add_arguments(install)

    summary = "remove what install made, and put back what it replaced"
    uninstall = commands.add("uninstall", _uninstall, summary, "--dry-run", "--keep-network")
    pods = uninstall.add_mutually_exclusive_group()
    text = "leave the devices, rules and addresses, and so the pods, to another flannel"
    pods.add_argument("--keep-network", action="store_true", help=text)
    pods.add_argument("--force", action="store_true", help="cut off the pods that are attached")
    for each in (install, uninstall):
        each.add_argument("--bin-dir", metavar="DIR", help="the runtime's plugin directory")
        each.add_argument("--dry-run", action="store_true", help="only list the steps")


def _install(options: argparse.Namespace) -> int:
    from flannel.tools.install import plan

    if options.daemon_flags and (options.plugins_only or options.no_service or options.rollback):
        flag = options.daemon_flags[0].partition("=")[0]
        raise SetupError(f"{flag} is for a service that this would not set up")
    if options.subnet_file and not options.plugins_only:
        raise SetupError("--subnet-file is for --plugins-only; the presets use the default path")
    if options.rollback:
        _carry_out(_installed(options), lambda held: plan.steps(held, plan.previous(held)), options)
        return 0
    bin_dir = options.bin_dir or PRESETS[options.preset].on(windows=_IS_WINDOWS).bin_dir
    _carry_out(bin_dir, lambda ledger: plan.steps(ledger, _wanted(options, ledger)), options)
    if not (options.plugins_only or options.no_service or options.dry_run):
        note("next: `pyflannel wait`, and then `pyflannel doctor`")
    return 0


def _wanted(options: argparse.Namespace, ledger: "Ledger") -> "Wanted":
    from flannel.daemon import flags
    from flannel.tools.install.plan import Wanted, shadowing_defaults
    from flannel.tools.install.versions import Version

    placed: dict[str, bytes | None] = {}
    daemon_flags, opens_firewall, net_conf = None, False, {}
    secret_flags: dict[str, str] = {}
    subnet_file = options.subnet_file or subnet_env.DEFAULT_PATH
    if not options.plugins_only:
        service_flags = None if options.no_service else options.daemon_flags
        made = config.generate(
            options, service_flags, ledger.service.flags if ledger.service else ()
        )
        set_aside = shadowing_defaults(next(iter(made.files)))
        for line in made.notes:
            if not any(path in line for path in set_aside):
                note(plain(line))
        for name in (each["type"] for each in json.loads(made.conflist)["plugins"][1:]):
            if not os.path.exists(path := os.path.join(ledger.bin_dir, name)):
                note(
                    f"no pod can start until {path} is there: it is in containernetworking/plugins"
                )
        net_conf = json.loads(made.net_conf)
        # The conflist last, since a runtime takes it as the sign that it can start pods.
        placed = {**dict.fromkeys(set_aside), **dict(reversed(made.files.items()))}
        opens_firewall = bool(made.windows_port) and not options.no_firewall
        if made.daemon_flags is not None and not options.no_service:
            ours = ["--register-service", "--serve-cni", *made.daemon_flags]
            given = flags.parse([*ours, *options.daemon_flags])
            if os.path.abspath(given.subnet_file) != os.path.abspath(subnet_file):
                raise SetupError(
                    f"the service must write {subnet_file}; pass no --subnet-file, and have no "
                    "other subnetFile in the conflist"
                )
            daemon_flags, secret_flags = flags.for_service(given)
        elif options.daemon_flags:
            raise SetupError(f"{options.preset} runs flannel's daemon itself, with its own flags")
    if options.with_python and daemon_flags and not _IS_WINDOWS:
        raise SetupError("--with-python is for the plugins alone; add --no-service")
    version = Version.of_this_program(
        ledger.home,
        with_python=options.with_python or _IS_WINDOWS,
        with_daemon=not options.plugins_only and (_IS_WINDOWS or not options.with_python),
    )
    return Wanted(
        version,
        os.path.abspath(subnet_file),
        placed,
        daemon_flags,
        opens_firewall,
        net_conf,
        secret_flags=secret_flags,
    )


def _uninstall(options: argparse.Namespace) -> int:
    from flannel.tools.install import removal

    how = {"keeps_network": options.keep_network, "is_forced": options.force}
    bin_dir = _installed(options)
    _carry_out(bin_dir, lambda ledger: removal.steps(ledger, options.client, **how), options)
    if os.path.isdir(kept := os.path.join(bin_dir, HOME, "replaced")) and not options.dry_run:
        note(f"{kept} still has the files that were replaced and not put back")
    return 0


def _installed(options: argparse.Namespace) -> str:
    usual = [preset.on(windows=_IS_WINDOWS).bin_dir for preset in PRESETS.values()]
    found = (each for each in usual if os.path.isdir(os.path.join(each, HOME)))
    return str(options.bin_dir or next(found, usual[0]))


def _carry_out(
    bin_dir: str, plan: Callable[["Ledger"], Iterable[Step]], options: argparse.Namespace
) -> None:
    from flannel.tools.install.ledger import Ledger

    ledger = Ledger.load(bin_dir)
    steps = list(plan(ledger))  # Whole, so that whatever is refused is refused before any change.
    if options.dry_run or not steps:
        print("\n".join(f"would {plain(s.text)}" for s in steps) or f"nothing to do in {bin_dir}")
        return
    umask = os.umask(0o022)  # Also for what Python itself writes, when it compiles the copy.
    try:
        with ledger.locked():
            for step in steps:
                print(plain(step.text), flush=True)
                step.do()
    finally:
        os.umask(umask)
