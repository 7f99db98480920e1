"""pyflannel config."""

import argparse

from flannel import conf_dir
from flannel.cli.commands import Commands


def register(commands: Commands) -> None:
    summary = "check that the runtime would use our CNI config, and not one that shadows it"
    config = commands.add("config", _config, summary, "check /etc/cni/net.d")
    config.add_argument("action", choices=["check"])
    config.add_argument("directory", help="the runtime's CNI config directory")


def _config(options: argparse.Namespace) -> int:
    print(f"the runtime uses {conf_dir.winner(options.directory)}")
    return 0
