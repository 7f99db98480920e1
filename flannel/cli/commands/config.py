"""pyflannel config, and config check."""

import argparse
import json
import ntpath
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from cni import files
from cni.config import Field
from flannel.cli.commands import Commands, add_json
from flannel.cli.terminal import note, plain, print_findings
from flannel.inputs.host_process import in_sandbox
from flannel.tools.config.presets import PRESETS, Preset
from flannel.tools.findings import exit_code

if TYPE_CHECKING:
    from flannel.tools.config.containerd import Directories
    from flannel.tools.config.generate import Generated

_SETTINGS = {
    "--backend": ("NAME", "vxlan (or overlay), or host-gw (or bridge)"),
    "--cluster-cidr": ("CIDR", "the pods' range; for dual stack, two with a comma"),
    "--service-cidr": ("CIDR", "the Services' ranges, with commas"),
    "--dns": ("ADDRESS", "cluster DNS, for Windows pods; with no Kubernetes, the site's"),
    "--domain": ("NAME", "the cluster's DNS domain, for Windows pods"),
    "--nodes-file": ("PATH", "the list of a site's boxes, where there is no Kubernetes"),
    "--node-name": ("NAME", "the node's name in the cluster"),
    "--node-ip": ("ADDRESS", "where other nodes reach it"),
    "--lan": ("CIDR", "its LAN, which NAT spares on Windows with host-gw"),
    "--nat-exception": ("CIDR", "more ranges that NAT spares, with commas"),
    "--vni": ("NUMBER", "VXLAN's; Windows needs 4096 or more"),
    "--port": ("NUMBER", "VXLAN's; Windows needs 4789"),
    "--mtu": ("NUMBER", "of the path between nodes, for VXLAN on Linux"),
    "--cni-version": ("VERSION", "default: 1.0.0, since containerd 1.6 rejects 1.1.0"),
}
_SYSTEMS = ("linux", "windows")


def register(commands: Commands) -> None:
    config = commands.add(
        "config",
        _config,
        "generate a node's conflist and net-conf.json, or check such files",
        "--kubeconfig ~/.kube/config",
        "--preset=k3s --os=windows --output-dir=win1",
        "--os=windows --backend=host-gw --node-ip=192.0.2.10 --lan=192.0.2.0/24 --print=conflist",
        "check /etc/cni/net.d /etc/kube-flannel/net-conf.json",
    )
    add_arguments(config)
    config.add_argument("--os", choices=_SYSTEMS, help="for another machine, with this system")
    output = config.add_mutually_exclusive_group()
    output.add_argument("--output-dir", metavar="DIR", help="write the files here")
    output.add_argument("--print", choices=("conflist", "net-conf"), help="print only this file")
    output.add_argument("--json", action="store_true", help="report as JSON")
    _register_check(config)


def _register_check(config: argparse.ArgumentParser) -> None:
    summary = "explain what is wrong in config files; exits with 1 if something breaks traffic"
    check = config.add_subparsers(metavar="[check]").add_parser(
        "check",
        prog="pyflannel config check",
        help=summary,
        description=summary,
        epilog="examples:\n  pyflannel config check kube-flannel.yml\n"
        "  pyflannel config check /etc/cni/net.d net-conf.json --service-cidr=10.96.0.0/12",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,  # Or it would undo the flags that came before `check`.
    )
    check.set_defaults(run=_check)
    kinds = "a conflist, a net-conf.json, a node list, a manifest, or a CNI config directory"
    check.add_argument("paths", nargs="+", metavar="PATH", help=kinds)
    check.add_argument("--os", choices=_SYSTEMS, help="default: what each file suggests")
    for flag in ("--service-cidr", "--node-ip"):
        check.add_argument(flag, metavar=_SETTINGS[flag][0], help=_SETTINGS[flag][1])
    check.add_argument("--kubeconfig", metavar="PATH", help="ask this cluster for its ranges")
    add_json(check)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that `generate` reads."""
    group = parser.add_argument_group(
        "the node's settings", "Each is taken from its flag, or the host or cluster, or the preset."
    )
    group.add_argument(
        "--preset", choices=PRESETS, help="default: kubeadm; with --nodes-file, edge"
    )
    group.add_argument("--kubeconfig", metavar="PATH", help="for discovery, and for the daemon")
    group.add_argument(
        "--no-discovery",
        action="store_true",
        help="use neither the cluster nor the net-conf.json here",
    )
    group.add_argument("--conf-dir", metavar="DIR", help="the runtime's CNI config directory")
    group.add_argument("--bin-dir", metavar="DIR", help="the runtime's plugin directory")
    text = "follow this net-conf.json, such as a ConfigMap's, and write none"
    group.add_argument("--net-config-path", metavar="PATH", help=text)
    for flag, (metavar, text) in _SETTINGS.items():
        group.add_argument(flag, metavar=metavar, help=text)
    parser.set_defaults(os=None)


def preset(options: argparse.Namespace) -> Preset:
    return PRESETS[options.preset or ("edge" if options.nodes_file else "kubeadm")]


def given_flags(options: argparse.Namespace) -> dict[str, str | bool | None]:
    """Those of `add_arguments`, by name."""
    names = ["preset", "kubeconfig", "no-discovery", "conf-dir", "bin-dir", "net-config-path"]
    names += (flag.removeprefix("--") for flag in _SETTINGS)
    return {name: getattr(options, name.replace("-", "_")) for name in names}


def directories(options: argparse.Namespace) -> "Directories":
    """This machine's runtime's, where they are not given."""
    from flannel.tools.config import containerd

    given = (options.conf_dir, options.bin_dir)
    return containerd.directories(preset(options), *given, windows=bool(options.client))


def generate(
    options: argparse.Namespace,
    service_flags: Sequence[str] | None = None,
    earlier_flags: Sequence[str] = (),
    forgotten: Mapping[str, str] | None = None,
    cluster_plugins: Sequence[str] = (),
) -> "Generated":
    from flannel.backends import underlay
    from flannel.tools.config import generate

    system, host = options.os or _host_system(options), None
    runtime = None if options.os else directories(options)
    if not options.os:
        client = options.client
        host = underlay.windows_host(client.host) if client else underlay.this_host()
    target = generate.Target(
        preset(options),
        windows=system == "windows",
        host=host,
        kubeconfig=options.kubeconfig,
        conf_dir=runtime.conf_dir if runtime else options.conf_dir,
        net_conf=options.net_config_path and in_sandbox(options.net_config_path),
        discovers=not options.no_discovery,
        client=options.client,
        service_flags=service_flags,
        earlier_flags=earlier_flags,
        forgotten=forgotten or {},
        cluster_plugins=cluster_plugins,
    )
    names = (flag.removeprefix("--").replace("-", "_") for flag in _SETTINGS)
    made = generate.generate(target, {n: value for n in names if (value := getattr(options, n))})
    return made._replace(bin_dir=runtime.bin_dirs[0]) if runtime else made


def _host_system(options: argparse.Namespace) -> str:
    return "windows" if options.client else "linux"


def _config(options: argparse.Namespace) -> int:
    made = generate(options)
    if options.json:
        texts = {path: content.decode() for path, content in made.files.items()}
        report = {"files": texts, "bin_dir": made.bin_dir, "daemon_flags": made.daemon_flags}
        print(json.dumps(report | {"notes": made.notes}, indent=2))
        return 0
    for line in made.notes:
        note(plain(line))
    if made.daemon_flags:
        note(plain(f"run the daemon as: flanneld {subprocess.list2cmdline(made.daemon_flags)}"))
    if options.print:
        sys.stdout.write((made.conflist if options.print == "conflist" else made.net_conf).decode())
        return 0
    for path, content in made.files.items():
        if options.output_dir:
            os.makedirs(options.output_dir, exist_ok=True)
            copy = os.path.join(options.output_dir, ntpath.basename(path))
            files.replace(copy, content, 0o644)
            print(f"wrote {copy}, which belongs at {path}")
        else:
            print(f"# {path}\n{content.decode()}")
    return 0


def _check(options: argparse.Namespace) -> int:
    from flannel.inputs.reading import subnets
    from flannel.tools.config import review

    services = subnets(Field(options.service_cidr, "--service-cidr"))
    if options.kubeconfig and not services:
        from flannel.clients import kubeconfig
        from flannel.tools.config import discover

        with kubeconfig.connect(options.kubeconfig) as api:
            services = discover.service_cidrs(api)
    node = Field(options.node_ip, "--node-ip").optional_address()
    known = review.Known(options.os, _host_system(options), services, node)
    findings = review.review(options.paths, known)
    if options.json:
        print(json.dumps({"findings": [each._asdict() for each in findings]}, indent=2))
    else:
        print_findings(findings)
    return exit_code(findings)
