"""pyflannel's commands. Each module's `register` adds its own, importing little until it runs."""

import argparse
import os
from collections.abc import Callable

import hns
from cni import subnet_env
from flannel.errors import FlannelError

Run = Callable[[argparse.Namespace], int]


class Commands:
    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._added = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(self, name: str, run: Run, summary: str, *examples: str) -> argparse.ArgumentParser:
        """Each example is what follows the command's name."""
        lines = "".join(f"\n  pyflannel {name} {example}".rstrip() for example in examples)
        parser = self._added.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"examples:{lines}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        parser.set_defaults(run=run)
        return parser


def add_path(parser: argparse.ArgumentParser, name: str, default: str, text: str) -> None:
    parser.add_argument(name, default=default, metavar="PATH", help=f"{text} (default: {default})")


def add_subnet_file(parser: argparse.ArgumentParser) -> None:
    add_path(parser, "--subnet-file", subnet_env.DEFAULT_PATH, "flanneld's lease")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="report as JSON")


def seconds(text: str) -> float:
    if not text.removesuffix("s").replace(".", "", 1).isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text.removesuffix("s"))


def users_kubeconfig() -> str | None:
    """The one that kubectl would use. We do not merge several, so none is chosen from them."""
    listed = [path for path in os.environ.get("KUBECONFIG", "").split(os.pathsep) if path]
    if len(listed) > 1:
        raise FlannelError("KUBECONFIG names several files; choose one with --kubeconfig")
    usual = os.path.expanduser(os.path.join("~", ".kube", "config"))
    return listed[0] if listed else usual if os.path.exists(usual) else None


def on_windows(options: argparse.Namespace, command: str) -> hns.Client:
    if not isinstance(options.client, hns.Client):
        raise FlannelError(f"{command} is for Windows nodes")
    return options.client
