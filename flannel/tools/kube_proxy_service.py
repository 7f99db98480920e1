"""Runs kube-proxy on Windows. It reads the network and the source VIP only when it starts."""

import logging
import os
import subprocess
import sys
import threading
from typing import NamedTuple
from uuid import UUID

import hns
from cni import files
from flannel.errors import TRANSIENT_ERRORS
from flannel.tools import kube_proxy, readiness

NAME = "kube-proxy"
LOG = files.on_system_drive("/var/log/flanneld/kube-proxy.log")
POLL_SECONDS = 1.0
_POLLS_A_CHECK = 10  # While kube-proxy runs, HNS is asked less often.

log = logging.getLogger("flannel")


class Paths(NamedTuple):
    program: str
    config: str  # The operator's. It is only read.
    subnet_file: str
    ipam_directory: str


class _Start(NamedTuple):
    network: UUID | None
    config: str


def running_config(subnet_file: str) -> str:
    return os.path.join(os.path.dirname(os.path.abspath(subnet_file)), "kube-proxy.yaml")


class Supervisor:
    """Starts kube-proxy once the network is ready, and again if it ends or its settings change."""

    def __init__(self, paths: Paths, client: hns.Client, network_name: str | None) -> None:
        self._paths, self._client, self._network_name = paths, client, network_name
        self._process: subprocess.Popen[bytes] | None = None
        self._started: _Start | None = None
        self._reason = ""
        self._job: object = None

    def serve(self, stop: threading.Event) -> int:
        try:
            while not stop.is_set():
                self._reconcile()
                stop.wait(POLL_SECONDS * (_POLLS_A_CHECK if self._process else 1))
        finally:
            self._end()
        log.info("stopped; Services keep their load balancers")
        return 0

    def _reconcile(self) -> None:
        if self._process and self._process.poll() is not None:
            log.error("kube-proxy ended with status %s", self._process.returncode)
            self._process = None
        try:
            wanted = self._wanted()
            if self._process and wanted != self._started:
                log.info("restarting kube-proxy: the network or the config has changed")
                self._end()
            if not self._process:
                self._start(wanted)
            self._reason = ""
        except TRANSIENT_ERRORS as error:  # One that runs is left running.
            if str(error) != self._reason:
                log.warning("waiting: %s", error)
            self._reason = str(error)

    def _wanted(self) -> _Start:
        _, config, subnet_file, ipam_directory = self._paths
        ready = readiness.check(subnet_file, self._client, self._network_name)
        winkernel = kube_proxy.settings(ready, self._client, ipam_directory, subnet_file)
        content, _ = kube_proxy.edited(config, kube_proxy.keys(winkernel))
        return _Start(ready.network.id if ready.network else None, content)

    def _start(self, wanted: _Start) -> None:
        path = running_config(self._paths.subnet_file)
        files.replace(path, wanted.config.encode(), 0o644)
        command = [self._paths.program, f"--config={path}"]
        self._process = process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self._started, self._job = wanted, _ending_with_us(process.pid)
        log.info("started %s", subprocess.list2cmdline(command))
        threading.Thread(target=_relay, args=[process], daemon=True).start()

    def _end(self) -> None:
        if self._process:
            self._process.kill()  # It holds no state, and on Windows takes no signal.
            self._process.wait()
            self._process = None


def _relay(process: "subprocess.Popen[bytes]") -> None:
    assert process.stdout
    with process.stdout:
        for line in process.stdout:
            log.info("%s", line.decode(errors="replace").rstrip())


def _ending_with_us(process_id: int) -> object:
    """A job. Without it, a kube-proxy that outlived our crash would run beside the next one."""
    if sys.platform == "win32":
        import pywintypes
        import win32api
        import win32con
        import win32job

        job, kind = win32job.CreateJobObject(None, ""), win32job.JobObjectExtendedLimitInformation
        limits = win32job.QueryInformationJobObject(job, kind)
        limits["BasicLimitInformation"]["LimitFlags"] |= win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        win32job.SetInformationJobObject(job, kind, limits)
        access = win32con.PROCESS_SET_QUOTA | win32con.PROCESS_TERMINATE
        try:
            win32job.AssignProcessToJobObject(job, win32api.OpenProcess(access, False, process_id))
        except pywintypes.error as error:  # Mostly, it has ended already.
            log.warning("kube-proxy will not end with this service: %s", error.strerror)
        return job
    else:  # noqa: RET505  # mypy follows a platform check only through if and else.
        return None
