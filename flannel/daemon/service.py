"""Windows services: flanneld's, unless another is named."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from flannel.errors import SetupError

assert sys.platform == "win32"

import pywintypes  # noqa: E402
import servicemanager  # noqa: E402
import win32api  # noqa: E402
import win32con  # noqa: E402
import win32event  # noqa: E402
import win32service  # noqa: E402
import win32serviceutil  # noqa: E402
import winerror  # noqa: E402

NAME = "flanneld"

_STOP_SECONDS = 60
_RESTART = {
    "ResetPeriod": 3600,
    "RebootMsg": None,
    "Command": None,
    # The last stands for every failure after it.
    "Actions": [(win32service.SC_ACTION_RESTART, delay) for delay in (1000, 5000, 15000)],
}


def register(command: str, name: str = NAME) -> None:
    """Create the service, or give the one that exists this command line."""
    settings = (
        win32service.SERVICE_WIN32_OWN_PROCESS,
        win32service.SERVICE_AUTO_START,
        win32service.SERVICE_ERROR_NORMAL,
        command,
        *(None, 0, None, None, None),  # No dependency on hns, whose restart would stop this.
    )
    with _explained("register", name):
        manager = win32service.OpenSCManager(None, None, win32service.SC_MANAGER_ALL_ACCESS)
        access = win32service.SERVICE_ALL_ACCESS
        try:
            service = win32service.CreateService(manager, name, name, access, *settings)
        except pywintypes.error as error:
            if error.winerror != winerror.ERROR_SERVICE_EXISTS:
                raise
            service = win32service.OpenService(manager, name, access)
            win32service.ChangeServiceConfig(service, *settings, None)
        change = win32service.ChangeServiceConfig2
        change(service, win32service.SERVICE_CONFIG_DESCRIPTION, "Pod networking (pyflannel)")
        change(service, win32service.SERVICE_CONFIG_FAILURE_ACTIONS, _RESTART)


def command_line(name: str = NAME) -> str:
    """Empty if there is no such service."""
    with _explained("read", name), _allowing(winerror.ERROR_SERVICE_DOES_NOT_EXIST):
        return str(win32service.QueryServiceConfig(_opened(name))[3])
    return ""


def arguments(name: str = NAME) -> list[str]:
    """The command line as words, the program first."""
    words = re.findall(r'(?:"[^"]*"|\S)+', command_line(name))
    return [word.replace('"', "") for word in words]


def is_running(name: str = NAME) -> bool:
    with _explained("read", name), _allowing(winerror.ERROR_SERVICE_DOES_NOT_EXIST):
        return bool(win32serviceutil.QueryServiceStatus(name)[1] != win32service.SERVICE_STOPPED)
    return False


def start(name: str = NAME) -> None:
    with _explained("start", name), _allowing(winerror.ERROR_SERVICE_ALREADY_RUNNING):
        win32serviceutil.StartService(name)


def stop(name: str = NAME) -> None:
    """Returns once its process has ended, which is after it has said that it has stopped."""
    with _explained("stop", name), _allowing(winerror.ERROR_SERVICE_DOES_NOT_EXIST):
        process_id = win32service.QueryServiceStatusEx(_opened(name))["ProcessId"]
        with _allowing(winerror.ERROR_INVALID_PARAMETER):  # There is no such process.
            process = win32api.OpenProcess(win32con.SYNCHRONIZE, False, process_id)
            for _ in range(_STOP_SECONDS):
                with suppress(pywintypes.error):  # One that is starting takes no orders.
                    win32serviceutil.StopService(name)
                if win32event.WaitForSingleObject(process, 1000) == win32event.WAIT_OBJECT_0:
                    return
            raise SetupError(f"the service {name} has not stopped in {_STOP_SECONDS} s")


def unregister(name: str = NAME) -> None:
    with _explained("unregister", name), _allowing(winerror.ERROR_SERVICE_DOES_NOT_EXIST):
        stop(name)
        win32serviceutil.RemoveService(name)


def run(serve: Callable[[threading.Event], int], name: str = NAME) -> None:
    """Hand this process to the service manager. `serve` returns an exit code once told to stop."""
    stop = threading.Event()

    class Service(win32serviceutil.ServiceFramework):  # type: ignore[misc]
        _svc_name_ = name

        def SvcDoRun(self) -> None:
            if code := serve(stop):
                os._exit(code)  # The manager restarts only a service that dies unannounced.

        def SvcStop(self) -> None:
            self.ReportServiceStatus(win32service.SERVICE_STOP_PENDING, waitHint=10_000)
            stop.set()

        SvcShutdown = SvcStop

    with _explained("run", name):
        servicemanager.Initialize(name)
        servicemanager.PrepareToHostSingle(Service)
        servicemanager.StartServiceCtrlDispatcher()


def _opened(name: str) -> object:
    manager = win32service.OpenSCManager(None, None, win32service.SC_MANAGER_CONNECT)
    access = win32service.SERVICE_QUERY_CONFIG | win32service.SERVICE_QUERY_STATUS
    return win32service.OpenService(manager, name, access)


@contextmanager
def _allowing(code: int) -> Iterator[None]:
    try:
        yield
    except pywintypes.error as error:
        if error.winerror != code:
            raise


@contextmanager
def _explained(verb: str, name: str) -> Iterator[None]:
    try:
        yield
    except pywintypes.error as error:
        hints = {
            winerror.ERROR_ACCESS_DENIED: " Run this as Administrator.",
            winerror.ERROR_FAILED_SERVICE_CONTROLLER_CONNECT: " Leave out --run-service.",
        }
        hint = hints.get(error.winerror, "")
        raise SetupError(f"cannot {verb} the service {name}: {error.strerror}{hint}") from error
