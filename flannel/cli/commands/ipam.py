"""pyflannel ipam."""

import argparse
import json
from collections import Counter
from typing import TYPE_CHECKING

from flannel.cli.commands import Commands, seconds, surveying
from flannel.cli.terminal import note
from flannel.errors import FlannelError

if TYPE_CHECKING:
    from flannel.tools.survey.addresses import Reservation


def register(commands: Commands) -> None:
    summary = "list this node's reserved addresses and whether their pods live, or free the leaked"
    ipam = commands.add("ipam", _ipam, summary, "", "release --dry-run", "release --network=cbr0")
    ipam.add_argument("action", nargs="?", choices=["list", "release"], default="list")
    ipam.add_argument("--dry-run", action="store_true", help="only show what release would free")
    ipam.add_argument("--network", metavar="NAME", help="only this CNI network")
    ipam.add_argument(
        "--min-age",
        type=seconds,
        default=60,
        metavar="SECONDS",
        help="wait until a reservation is this old, in case a Go plugin is at work (default: 60)",
    )
    surveying.add_flags(ipam)


def _ipam(options: argparse.Namespace) -> int:
    from flannel.tools.survey.addresses import Addresses

    if options.dry_run and options.action != "release":
        raise FlannelError("--dry-run is for `pyflannel ipam release`")
    addresses = Addresses(surveying.node(options), options.network)
    if options.action == "list":
        listed = addresses.listed()
        counts = Counter(each.state for each in listed)
        total = ", ".join(f"{count} {state}" for state, count in counts.items())
        _show(options, "reservations", listed, total or f"no reservations in {addresses.directory}")
        return 0
    if options.dry_run:
        leaked = [each for each in addresses.listed() if each.state == "leaked"]
        _show(options, "wouldRelease", leaked, f"would release {len(leaked)}")
    else:
        freed = addresses.release(options.min_age, _on_wait)
        _show(options, "released", freed, f"released {len(freed)}")
    return 0


def _on_wait(left: float) -> None:
    note(f"waiting {left:.0f} s, since a recent reservation may belong to a pod that is starting")


def _show(options: argparse.Namespace, key: str, listed: "list[Reservation]", total: str) -> None:
    from flannel.cli.tables import table

    rows = [each.to_json() for each in listed]
    if options.json:
        print(json.dumps({key: rows}, indent=1))
        return
    columns = ("network", "address", "state", "pod", "container")
    if rows:
        print(table(map(str.upper, columns), [[row[c] for c in columns] for row in rows]))
    print(total)
