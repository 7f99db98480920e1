"""flanneld as a systemd unit."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from cni import files
from flannel.errors import SetupError
from flannel.tools.install.ledger import Ledger

NAME = "flanneld.service"
_PATH = f"/etc/systemd/system/{NAME}"
FILES = (_PATH,)
_UNIT = """\
# Written by `pyflannel install`.
[Unit]
Description=Pod networking (pyflannel)
Wants=network-online.target modprobe@br_netfilter.service
After=network-online.target modprobe@br_netfilter.service

[Service]
# Not Type=notify: the boot must not wait for the API server, or for a podCIDR.
ExecStart={command}
Restart=always
RestartSec=5

[Install]
WantedBy=multi-user.target
"""


def check() -> None:
    if not shutil.which("systemctl"):
        raise SetupError("this host has no systemd; pass --no-service, and run flanneld yourself")
    if os.stat("/proc/self").st_uid:
        raise SetupError("installing the service needs root")
    # Of drop-ins with one name, systemd reads the one in the last of these directories.
    directories = (Path(top, f"systemd/system/{NAME}.d") for top in ("/usr/lib", "/run", "/etc"))
    for path in {each.name: each for d in directories for each in d.glob("*.conf")}.values():
        if re.search(rb"(?m)^\s*ExecStart\s*=", files.read(str(path)) or b""):
            remedy = "remove those lines, and pass their flags after --"
            raise SetupError(f"{path} sets ExecStart, which would replace our command; {remedy}")


def is_stopped() -> bool:
    """In a chroot, nothing can run and nothing is amiss."""
    return _has_booted() and _state() not in ("active", "activating")


def start(command: list[str], ledger: Ledger) -> None:
    # JSON's escapes are systemd's too; it also expands % and $.
    words = (json.dumps(word, ensure_ascii=False) for word in command)
    line = " ".join(words).replace("%", "%%").replace("$", "$$")
    ledger.place(_PATH, os.fsencode(_UNIT.format(command=line)))
    if _systemctl("is-enabled", NAME, check=False) != "enabled":
        assert ledger.service
        ledger.service.was_enabled_by_us = True
        ledger.save()
        _systemctl("enable", NAME)
    if _has_booted():
        _systemctl("daemon-reload")
        _systemctl("restart", NAME)


def remove(ledger: Ledger) -> None:
    assert ledger.service
    if _has_booted() and _state() != "inactive":
        _systemctl("stop", NAME)
    if ledger.service.was_enabled_by_us and os.path.exists(_PATH):
        _systemctl("disable", NAME)
    if _PATH in ledger.placed:
        ledger.restore(_PATH)
    if _has_booted():
        _systemctl("daemon-reload")


def _has_booted() -> bool:
    return os.path.isdir("/run/systemd/system")


def _state() -> str:
    return _systemctl("is-active", NAME, check=False)


def _systemctl(*arguments: str, check: bool = True) -> str:
    done = subprocess.run(["systemctl", *arguments], capture_output=True, text=True)
    if check and done.returncode:
        raise SetupError(f"systemctl {' '.join(arguments)} failed: {done.stderr.strip()}")
    return done.stdout.strip()
