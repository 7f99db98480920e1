"""pyflannel demo."""

import argparse

from flannel.cli.commands import Commands


def register(commands: Commands) -> None:
    summary = "build three Linux nodes in throwaway namespaces, and probe their pods"
    demo = commands.add("demo", _demo, summary, "--keep")
    demo.add_argument("--keep", action="store_true", help="leave the cluster up to explore")


def _demo(options: argparse.Namespace) -> int:
    from flannel.tools.demo import launch

    return launch.run(keep=options.keep)
