"""The pyflannel command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from flannel.demo import launch
from flannel.errors import FlannelError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pyflannel", description="Pod networking for mixed Windows and Linux clusters."
    )
    parser.add_argument("--version", action="version", version=f"pyflannel {version('pyflannel')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    summary = "build three Linux nodes in throwaway namespaces, and probe their pods"
    demo = commands.add_parser("demo", help=summary, description=summary)
    demo.add_argument("--keep", action="store_true", help="leave the cluster up to explore")
    demo.set_defaults(run=lambda options: launch.run(keep=options.keep))
    options = parser.parse_args(argv)
    try:
        return int(options.run(options))
    except FlannelError as error:
        print(f"pyflannel: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
