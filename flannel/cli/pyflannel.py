"""The pyflannel command."""

import argparse
import sys
from collections.abc import Sequence

import hns
from flannel.build import VERSION
from flannel.cli import use_utf8
from flannel.cli.commands import (
    Commands,
    config,
    demo,
    doctor,
    explain,
    install,
    ipam,
    selftest,
    serve,
    status,
    wait,
)
from flannel.errors import TRANSIENT_ERRORS

_MODULES = (demo, config, install, serve, status, doctor, explain, ipam, wait, selftest)


def main(argv: Sequence[str] | None = None, *, client: hns.Client | None = None) -> int:
    use_utf8()
    options = _parser().parse_args(argv)
    options.client = client or (hns.Client() if sys.platform == "win32" else None)
    try:
        return int(options.run(options))
    except TRANSIENT_ERRORS as error:
        print(f"pyflannel: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pyflannel", description="Pod networking for mixed Windows and Linux clusters."
    )
    parser.add_argument("--version", action="version", version=f"pyflannel {VERSION}")
    commands = Commands(parser)
    for module in _MODULES:
        module.register(commands)
    return parser
