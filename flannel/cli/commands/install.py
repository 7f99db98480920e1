"""pyflannel install."""

import argparse
import os
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from cni import files
from flannel.cli.commands import Commands, add_subnet_file
from flannel.cli.terminal import plain
from flannel.errors import SetupError
from flannel.install import Step

if TYPE_CHECKING:
    from flannel.install.ledger import Ledger


def register(commands: Commands) -> None:
    summary = "set this node up, or upgrade it; safe while pods are starting"
    install = commands.add("install", _install, summary, "--plugins-only --bin-dir=/opt/cni/bin")
    install.add_argument("--bin-dir", metavar="DIR", required=True)
    add_subnet_file(install)
    install.add_argument("--plugins-only", action="store_true", required=True)
    install.add_argument("--with-python", action="store_true")
    install.add_argument("--dry-run", action="store_true", help="only list the steps")


def _install(options: argparse.Namespace) -> int:
    from flannel.install import plan
    from flannel.install.versions import Version

    def steps(ledger: "Ledger") -> Iterable[Step]:
        with_python = options.with_python or sys.platform == "win32"
        version = Version.of_this_program(ledger.home, with_python=with_python, with_daemon=False)
        return plan.steps(ledger, plan.Wanted(version, os.path.abspath(options.subnet_file)))

    _carry_out(options.bin_dir, steps, is_dry_run=options.dry_run)
    return 0


def _carry_out(
    bin_dir: str, plan: Callable[["Ledger"], Iterable[Step]], *, is_dry_run: bool
) -> None:
    from flannel.install.ledger import Ledger

    ledger = Ledger.load(bin_dir)
    steps = list(plan(ledger))  # Whole, so that whatever is refused is refused before any change.
    if is_dry_run or not steps:
        print("\n".join(f"would {plain(step.text)}" for step in steps) or "nothing to do")
        return
    ledger.make_directories(ledger.home)
    try:
        with files.locked(str(ledger.home / "lock"), wait=False):
            for step in plan(Ledger.load(bin_dir)) if ledger != Ledger.load(bin_dir) else steps:
                print(plain(step.text), flush=True)
                step.do()
    except BlockingIOError as error:
        raise SetupError(f"another install is at work in {ledger.home}") from error
