"""Our Windows services, and the firewall's rule for VXLAN."""

import ctypes
import os
import subprocess
import sys

assert sys.platform == "win32"

from cni import files  # noqa: E402
from flannel.daemon import service  # noqa: E402
from flannel.errors import SetupError  # noqa: E402
from flannel.tools.install.ledger import Ledger  # noqa: E402

NAME = service.NAME
FILES = ()
_RULE = 'rule name="pyflannel VXLAN"'


def check() -> None:
    if not ctypes.WinDLL("shell32").IsUserAnAdmin():
        raise SetupError("installing the service needs an Administrator's shell")


def is_stopped() -> bool:
    return not service.is_running()


def start(command: list[str], ledger: Ledger, name: str = NAME) -> None:
    if (held := service.command_line(name)) and not _is_ours(held, ledger):
        # Not in the ledger, which any user can read: the command may hold a password.
        files.make_directories(str(ledger.replaced), 0o700)
        files.replace(_replaced_path(ledger, name), held.encode(), 0o600, durable=True)
    service.stop(name)
    service.register(subprocess.list2cmdline([*command, "--run-service"]), name)
    service.start(name)


def remove(ledger: Ledger, name: str = NAME) -> None:
    if not _is_ours(service.command_line(name), ledger):
        return  # Someone else's by now.
    kept = (files.read(_replaced_path(ledger, name)) or b"").decode()
    recorded = ledger.service.replaced_command if ledger.service and name == NAME else ""
    if replaced := kept or recorded:
        service.stop(name)
        service.register(replaced, name)
        files.remove(_replaced_path(ledger, name))
    else:
        service.unregister(name)


def open_firewall() -> None:
    close_firewall()  # netsh would add a second of the same name.
    done = _netsh(f"add {_RULE} dir=in action=allow protocol=UDP localport=4789")
    if done.returncode:
        reason = done.stdout.decode("oem", "replace").strip()
        raise SetupError(f"netsh could not open UDP 4789: {reason}; --no-firewall leaves it to you")


def close_firewall() -> None:
    _netsh(f"delete {_RULE}")  # It fails if there is none.


def _replaced_path(ledger: Ledger, name: str) -> str:
    return str(ledger.replaced / f"{name}.command")


def _is_ours(command_line: str, ledger: Ledger) -> bool:
    return os.path.normcase(ledger.home) in os.path.normcase(command_line)


def _netsh(arguments: str) -> "subprocess.CompletedProcess[bytes]":
    # One string, since netsh wants its quotes where Python would not put them.
    program = os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "netsh.exe")
    line = f'"{program}" advfirewall firewall {arguments}'
    return subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True)
