"""Starts the demo in network, mount and PID namespaces of its own.

Everything that it makes lives in those, so the kernel clears it all away when its first process
ends, however that happens.
"""

import os
import shutil
import subprocess
import sys
from itertools import product

from flannel.build import ROOT
from flannel.errors import SetupError
from flannel.tools.demo import COVERED
from vxlan.firewall.executables import find_nft

# A kept demo does not exit, so it ends its output with one of these lines instead.
KEPT_STATUS = {"\0passed\n": 0, "\0failed\n": 1}

_ISOLATION = ["--net", "--mount", "--pid", "--fork", "--kill-child"]
_AS_ROOT = ["--user", "--map-root-user"]


def run(*, keep: bool) -> int:
    command = [*_unshare(), sys.executable, "-u", "-P", "-m", "flannel.tools.demo.show"]
    # Its output is relayed, so that a kept demo holds no terminal or pipe of the caller's.
    process = subprocess.Popen(
        [*command, "--keep"] if keep else command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        for line in process.stdout or ():
            if line in KEPT_STATUS:
                return KEPT_STATUS[line]
            print(line, end="", flush=True)
    except BaseException:
        process.kill()
        raise
    return process.wait()


def _unshare() -> list[str]:
    if not sys.platform.startswith("linux"):
        raise SetupError("the demo needs Linux, for its network namespaces")
    for covered, needed in product(COVERED, (sys.prefix, str(ROOT))):
        if os.path.realpath(needed).startswith(f"{covered}/"):
            raise SetupError(
                f"the demo covers {covered} with its own, so it cannot run from {needed}"
            )
    if not shutil.which("unshare"):
        raise SetupError("the demo needs the unshare program: install the util-linux package")
    try:
        find_nft()
    except OSError as error:
        raise SetupError(error.strerror) from error
    for options in ([], _AS_ROOT):
        command = ["unshare", *options, *_ISOLATION]
        trial = subprocess.run([*command, "true"], capture_output=True, text=True)
        if trial.returncode == 0:
            return command
    raise SetupError(
        "the demo needs root or unprivileged user namespaces, and has neither "
        f"({trial.stderr.strip()}); try: sudo {os.path.abspath(sys.argv[0])} demo"
    )
