"""pyflannel ipam."""

import argparse
import os

from cni.ipam import store
from flannel.cli.commands import Commands, add_path
from flannel.cli.terminal import plain


def register(commands: Commands) -> None:
    ipam = commands.add("ipam", _ipam, "list this node's reserved addresses and their owners", "")
    add_path(ipam, "--ipam-dir", store.DEFAULT_DIRECTORY, "host-local's dataDir")


def _ipam(options: argparse.Namespace) -> int:
    for network in sorted(os.listdir(options.ipam_dir)):
        for address, owner in store.Store(os.path.join(options.ipam_dir, network)).owners().items():
            print(plain(f"{network} {address} {owner.container_id}"))
    return 0
