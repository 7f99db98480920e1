"""What `install` is to make of the node, by its flags and by those of earlier installs."""

import argparse
import json
import os
import sys

from cni import subnet_env
from flannel.cli.commands import config
from flannel.cli.terminal import note, plain
from flannel.daemon import flags
from flannel.errors import SetupError
from flannel.tools.config.daemon_flags import spelled
from flannel.tools.install import kube_proxy, memory, network_policy
from flannel.tools.install.ledger import Given, Ledger
from flannel.tools.install.plan import Wanted, shadowing_defaults
from flannel.tools.install.versions import Version

_IS_WINDOWS = sys.platform == "win32"
_REMEMBERED_SWITCHES = ("no-service", "with-python", "no-firewall")


def plugin_directories(options: argparse.Namespace) -> list[str]:
    return [options.bin_dir] if options.bin_dir else config.directories(options).bin_dirs


def recall(options: argparse.Namespace, ledger: Ledger) -> tuple[Given, dict[str, str]]:
    """Add earlier installs' flags to `options`. Return all that apply, and the values that went."""
    now = memory.of_command(_settings(options), options.daemon_flags)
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


def wanted(options: argparse.Namespace, ledger: Ledger, forgotten: dict[str, str]) -> Wanted:
    placed: dict[str, bytes | None] = {}
    daemon_flags, opens_firewall, net_conf, proxy = None, False, {}, None
    secret_flags: dict[str, str] = {}
    bin_dirs, cluster_plugins = plugin_directories(options), None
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
            written = flags.as_written(options.daemon_flags)
            network_policy.check(given, is_chosen="network-policy" in written)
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


def check_kube_proxy_is_ours(options: argparse.Namespace) -> None:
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


def refuse_settings(options: argparse.Namespace) -> None:
    """For a rollback, which needs only to know where the install is."""
    for name, value in _settings(options).items():
        if value not in (None, False) and name != "bin-dir":
            raise SetupError(f"--rollback restores the earlier settings; leave out --{name}")


def _settings(options: argparse.Namespace) -> dict[str, str | bool | None]:
    switches = {name: getattr(options, name.replace("-", "_")) for name in _REMEMBERED_SWITCHES}
    return config.given_flags(options) | switches


def _kube_proxy(
    options: argparse.Namespace, ledger: Ledger, daemon: argparse.Namespace, network_name: str
) -> kube_proxy.Wanted | None:
    earlier = ledger.kube_proxy
    program = options.kube_proxy or (earlier and earlier.program)
    credentials = options.kube_proxy_kubeconfig or (earlier and earlier.kubeconfig)
    if not program:
        if credentials:
            raise SetupError("--kube-proxy-kubeconfig needs --kube-proxy")
        return None
    proxy = kube_proxy.Wanted(
        os.path.abspath(program),
        os.path.abspath(credentials) if credentials else "",
        daemon.kubeconfig_file,
        daemon.node_name,
        network_name,
        os.path.abspath(daemon.ipam_dir),
    )
    if not options.no_discovery:
        for line in kube_proxy.cautions(proxy):
            note(plain(line))
    return proxy
