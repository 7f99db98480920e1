"""pyflannel install, and uninstall."""

import argparse
import json
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from cni import subnet_env
from flannel.cli.commands import Commands, config
from flannel.cli.terminal import note, plain
from flannel.errors import SetupError
from flannel.tools.install import Step, exposure

if TYPE_CHECKING:
    from flannel.tools.install import kube_proxy
    from flannel.tools.install.ledger import Given, Ledger
    from flannel.tools.install.plan import Wanted

_IS_WINDOWS = sys.platform == "win32"
_REMEMBERED_SWITCHES = ("no-service", "with-python", "no-firewall")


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
        _check_kube_proxy_is_ours(options)
        ledger = _installed(options)
        _carry_out(ledger, plan.steps(ledger, plan.previous(ledger)), options)
        return 0
    ledger = _ledger(options)
    given, forgotten = _recall(options, ledger)
    _check_kube_proxy_is_ours(options)
    wanted = _wanted(options, ledger, forgotten)._replace(given=given)
    _carry_out(ledger, plan.steps(ledger, wanted), options)
    if not _IS_WINDOWS:
        for cause in exposure.writable_by_anyone([wanted.bin_dir or ledger.bin_dir]):
            note(plain(f"{cause}; {exposure.REMEDY}"))
    if not (options.plugins_only or options.no_service or options.dry_run):
        note("next: `pyflannel wait`, and then `pyflannel doctor`")
    return 0


def _bin_dirs(options: argparse.Namespace) -> list[str]:
    return [options.bin_dir] if options.bin_dir else config.directories(options).bin_dirs


def _ledger(options: argparse.Namespace) -> "Ledger":
    from flannel.tools.install.ledger import Ledger

    if options.bin_dir:
        return Ledger.load(options.bin_dir)
    if not (options.preset or options.nodes_file) and (found := _installed(options)).given:
        return found
    usual = config.preset(options).on(windows=_IS_WINDOWS).bin_dir
    return Ledger.first_of([*_bin_dirs(options), usual])


def _recall(options: argparse.Namespace, ledger: "Ledger") -> tuple["Given", dict[str, str]]:
    """Add earlier installs' flags to `options`. Return all that apply, and the values that went."""
    from flannel.tools.config.daemon_flags import spelled
    from flannel.tools.install import memory
    from flannel.tools.install.ledger import Given

    switches = {name: getattr(options, name.replace("-", "_")) for name in _REMEMBERED_SWITCHES}
    now = memory.of_command(config.given_flags(options) | switches, options.daemon_flags)
    earlier = memory.recalled(ledger)
    wants_service = bool(options.daemon_flags or options.kube_proxy)
    given = memory.merged(Given() if options.reset else earlier, now, wants_service=wants_service)
    if options.plugins_only:  # It touches nothing else, so only the launchers' place matters.
        given = Given(
            {name: given.own[name] for name in ("preset", "bin-dir") if name in given.own}
        )
    for name, value in given.own.items():
        setattr(options, name.replace("-", "_"), value)
    options.daemon_flags = [] if options.no_service else spelled(given.daemon | now.daemon)
    if recalled := list(memory.spelled(given, without=now)):
        note(plain(f"from earlier installs: {' '.join(recalled)} (--reset forgets them)"))
    return memory.for_ledger(given), memory.forgotten(earlier, given)


def _wanted(options: argparse.Namespace, ledger: "Ledger", forgotten: dict[str, str]) -> "Wanted":
    from flannel.daemon import flags
    from flannel.tools.install import network_policy
    from flannel.tools.install.plan import Wanted, shadowing_defaults
    from flannel.tools.install.versions import Version

    placed: dict[str, bytes | None] = {}
    daemon_flags, opens_firewall, net_conf, proxy = None, False, {}, None
    secret_flags: dict[str, str] = {}
    bin_dirs, cluster_plugins = _bin_dirs(options), None
    subnet_file = options.subnet_file or subnet_env.DEFAULT_PATH
    if not options.plugins_only:
        service_flags = None if options.no_service else options.daemon_flags
        earlier = ledger.service.flags if ledger.service else ()
        made = config.generate(options, service_flags, earlier, forgotten, ledger.cluster_plugins)
        cluster_plugins = made.cluster_plugins
        set_aside = shadowing_defaults(next(iter(made.files)))
        for line in made.notes:
            if not any(path in line for path in set_aside):
                note(plain(line))
        for name in (each["type"] for each in json.loads(made.conflist)["plugins"][1:]):
            if not any(os.path.exists(os.path.join(each, name)) for each in bin_dirs):
                path = os.path.join(bin_dirs[0], name)
                note(
                    f"no pod can start until {path} is there: it is in containernetworking/plugins"
                )
        net_conf = json.loads(made.net_conf)
        # The conflist last, since a runtime takes it as the sign that it can start pods.
        placed = {**dict.fromkeys(set_aside), **dict(reversed(made.files.items()))}
        opens_firewall = bool(made.windows_port) and not options.no_firewall
        if made.daemon_flags is not None and not options.no_service:
            ours = ["--register-service", "--serve-cni", *made.daemon_flags]
            given = flags.parse([*ours, "--report-status", *options.daemon_flags])
            given.report_status &= given.kube_subnet_mgr
            if os.path.abspath(given.subnet_file) != os.path.abspath(subnet_file):
                raise SetupError(
                    f"the service must write {subnet_file}; pass no --subnet-file, and have no "
                    "other subnetFile in the conflist"
                )
            daemon_flags, secret_flags = flags.for_service(given)
            if given.network_policy and not options.no_discovery:
                for line in network_policy.cautions(given):
                    note(plain(line))
            proxy = _kube_proxy(options, ledger, given, json.loads(made.conflist)["name"])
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
        bin_dir=os.path.abspath(bin_dirs[0]),
        proxy=proxy,
        searched=[os.path.abspath(each) for each in bin_dirs],
        cluster_plugins=cluster_plugins,
    )


def _check_kube_proxy_is_ours(options: argparse.Namespace) -> None:
    if not (options.kube_proxy or options.kube_proxy_kubeconfig):
        return
    if not config.preset(options).has_kubernetes:
        raise SetupError("--kube-proxy needs Kubernetes")
    if config.preset(options).runs_daemon:
        raise SetupError(f"{options.preset} runs kube-proxy itself; leave out --kube-proxy")
    if not _IS_WINDOWS:
        raise SetupError("--kube-proxy is for Windows; on Linux, the cluster runs kube-proxy")
    if options.plugins_only or options.no_service or options.rollback:
        raise SetupError("--kube-proxy is for a service that this would not set up")


def _kube_proxy(
    options: argparse.Namespace, ledger: "Ledger", daemon: argparse.Namespace, network_name: str
) -> "kube_proxy.Wanted | None":
    from flannel.tools.install import kube_proxy

    earlier = ledger.kube_proxy
    program = options.kube_proxy or (earlier and earlier.program)
    credentials = options.kube_proxy_kubeconfig or (earlier and earlier.kubeconfig)
    if not program:
        if credentials:
            raise SetupError("--kube-proxy-kubeconfig needs --kube-proxy")
        return None
    wanted = kube_proxy.Wanted(
        os.path.abspath(program),
        os.path.abspath(credentials) if credentials else "",
        daemon.kubeconfig_file,
        daemon.node_name,
        network_name,
        os.path.abspath(daemon.ipam_dir),
    )
    if not options.no_discovery:
        for line in kube_proxy.cautions(wanted):
            note(plain(line))
    return wanted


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
