"""The pyflannel command."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version

import hns
from cni import subnet_env
from cni.ipam import store
from flannel import conf_dir, kube_proxy, readiness, status
from flannel.cli import use_utf8
from flannel.errors import MAY_PASS, FlannelError

_LINK_WARNING = """\
The overlay and bridge checks make a network on this host's adapter. That can cut the host off for
about 25 s, up to four times, and end remote sessions. Routes that are lost are put back."""


def main(argv: Sequence[str] | None = None, *, client: hns.Client | None = None) -> int:
    use_utf8()
    options = _parser().parse_args(argv)
    options.client = client or (hns.Client() if sys.platform == "win32" else None)
    try:
        return int(options.run(options))
    except MAY_PASS as error:
        print(f"pyflannel: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pyflannel", description="Pod networking for mixed Windows and Linux clusters."
    )
    parser.add_argument("--version", action="version", version=f"pyflannel {version('pyflannel')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        name: str, run: Callable[[argparse.Namespace], int], summary: str, example: str
    ) -> argparse.ArgumentParser:
        epilog = f"example: pyflannel {name} {example}"
        added = commands.add_parser(name, help=summary, description=summary, epilog=epilog)
        added.set_defaults(run=run)
        return added

    summary = "build three Linux nodes in throwaway namespaces, and probe their pods"
    demo = command("demo", _demo, summary, "--keep")
    demo.add_argument("--keep", action="store_true", help="leave the cluster up to explore")

    wait = command("wait", _wait, "block until pods can attach on this node", "--timeout=300")
    wait.add_argument(
        "--timeout", type=_seconds, default=0, metavar="SECONDS", help="exit with 1 after this long"
    )

    summary = "print kube-proxy's configuration for this Windows node, or update a file of it"
    proxy = command("kube-proxy-config", _kube_proxy, summary, r"--update=C:\k\kube-proxy.yaml")
    proxy.add_argument("--update", metavar="FILE", help="set the keys in this file instead")
    _add_path(proxy, "--ipam-dir", store.DEFAULT_DIRECTORY, "host-local's dataDir")
    for each in (wait, proxy):
        _add_path(each, "--subnet-file", subnet_env.DEFAULT_PATH, "flanneld's lease")
        each.add_argument("--network-name", metavar="NAME", help="default: the lease's HNS network")

    summary = "show how flanneld is doing on this node; exits with 1 unless it is ready"
    report = command("status", _status, summary, "--json")
    _add_path(report, "--subnet-file", subnet_env.DEFAULT_PATH, "flanneld's lease")
    report.add_argument("--json", action="store_true", help="report as JSON")

    summary = "check that the runtime would use our CNI config, and not one that shadows it"
    config = command("config", _config, summary, "check /etc/cni/net.d")
    config.add_argument("action", choices=["check"])
    config.add_argument("directory", help="the runtime's CNI config directory")

    summary = "check our assumptions against this machine's HNS, on scratch networks"
    selftest = command("selftest", _selftest, summary, "--yes --json")
    selftest.add_argument("--yes", action="store_true", help="also run what can cut the host off")
    selftest.add_argument("--json", action="store_true", help="report as JSON")
    return parser


def _add_path(parser: argparse.ArgumentParser, name: str, default: str, text: str) -> None:
    parser.add_argument(name, default=default, metavar="PATH", help=f"{text} (default: {default})")


def _seconds(text: str) -> float:
    if not text.removesuffix("s").replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text.removesuffix("s"))


def _demo(options: argparse.Namespace) -> int:
    from flannel.demo import launch

    return launch.run(keep=options.keep)


def _wait(options: argparse.Namespace) -> int:
    probe = partial(readiness.check, options.subnet_file, options.client, options.network_name)
    ready = readiness.wait(probe, options.timeout, lambda reason: _note(f"waiting: {reason}"))
    print(f"ready: {ready.subnet}" + (f" on {ready.network.name}" if ready.network else ""))
    return 0


def _config(options: argparse.Namespace) -> int:
    print(f"the runtime uses {conf_dir.winner(options.directory)}")
    return 0


def _status(options: argparse.Namespace) -> int:
    document = status.read(options.subnet_file)
    print(json.dumps(document, indent=1) if options.json else "\n".join(status.describe(document)))
    return int(not document["ready"])


def _kube_proxy(options: argparse.Namespace) -> int:
    client = _on_windows(options, "kube-proxy-config")
    try:
        ready = readiness.check(options.subnet_file, client, options.network_name)
    except FlannelError as error:
        raise FlannelError(f"{error}. Run `pyflannel wait` first.") from error
    settings = kube_proxy.settings(ready, client, options.ipam_dir)
    if not options.update:
        print(kube_proxy.render(settings), end="")
    elif kube_proxy.update(options.update, settings):
        print(f"updated {options.update}; restart kube-proxy if it is running")
    else:
        print(f"{options.update} is up to date")
    return 0


def _selftest(options: argparse.Namespace) -> int:
    from flannel.selftest import suite

    client, findings = _on_windows(options, "selftest"), []
    hns_version = client.version()

    def report(finding: suite.Finding) -> None:
        findings.append(finding)
        if not options.json:
            detail = f"\n{'':13}{finding.detail}" if finding.detail else ""
            print(f"{finding.verdict:13}{finding.check}: {finding.assumption}{detail}", flush=True)

    _note(_LINK_WARNING)
    suite.run(client, report, may_cut_link=options.yes or _is_confirmed("Run them too?"))
    verdicts = [finding.verdict for finding in findings]
    if options.json:
        listed = [finding._asdict() for finding in findings]
        print(json.dumps({"hnsVersion": str(hns_version), "checks": listed}, indent=1))
    else:
        counts = (f"{verdicts.count(each)} {each}" for each in ("held", "failed", "not checked"))
        print(f"HNS {hns_version}: {', '.join(counts)}")
    return int("failed" in verdicts)


def _is_confirmed(question: str) -> bool:
    if not sys.stdin or not sys.stdin.isatty():
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _on_windows(options: argparse.Namespace, command: str) -> hns.Client:
    if not isinstance(options.client, hns.Client):
        raise FlannelError(f"{command} is for Windows nodes")
    return options.client


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
