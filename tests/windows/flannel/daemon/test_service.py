"""flanneld under Wine's service manager."""

import json
import threading

import pytest

from tests.support.tools import eventually
from tests.support.wine import PYTHON, SCRIPTS

FLANNELD = rf"{SCRIPTS}\flanneld.exe"
LOG = "C:/var/log/flanneld/flanneld.log"
STOPPED, RUNNING = 1, 4
# Wine accepts failure actions and forgets them, so they are noted on their way in.
REGISTER = """
import json, sys, win32service
from flannel.cli import flanneld
real, sent = win32service.ChangeServiceConfig2, {}
def note(service, level, value):
    sent[level] = value
    real(service, level, value)
win32service.ChangeServiceConfig2 = note
assert flanneld.main(sys.argv[1:]) == 0
print(json.dumps(sent))
"""
ALLOWED = """
import sys, win32security as s
acl = s.GetFileSecurity(sys.argv[1], s.DACL_SECURITY_INFORMATION).GetSecurityDescriptorDacl()
print(*(s.ConvertSidToStringSid(acl.GetAce(at)[2]) for at in range(acl.GetAceCount())))
"""


class Service:
    def __init__(self, windows):
        self._windows = windows

    def control(self, call):
        script = f"import json, win32serviceutil as u; print(json.dumps(u.{call}('flanneld')))"
        return json.loads(self._windows.run(PYTHON, "-c", script).stdout)

    def ended(self):
        """Its Windows error code, once it has stopped."""
        return eventually(
            lambda: (s := self.control("QueryServiceStatus"))[1] == STOPPED and s, 60
        )[3]

    def says(self, text):
        log = self._windows.path(LOG)
        eventually(
            lambda: log.exists() and text in log.read_text(), 60, lambda: log.read_text()[-3000:]
        )


@pytest.fixture
def service(windows, kernel, cluster):
    cluster.add_node("win1", "10.244.1.0/24")
    windows.write("C:/etc/my config", cluster.kubeconfig.read_text())
    net_conf = {"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan"}}
    windows.write("C:/etc/kube-flannel/net-conf.json", json.dumps(net_conf))
    flags = ["--register-service", "--kube-subnet-mgr", r"--kubeconfig-file=etc\my config"]
    windows.run(FLANNELD, *flags, env={"NODE_NAME": "another"})
    sent = windows.run(PYTHON, "-c", REGISTER, *flags, env={"NODE_NAME": "win1"}).stdout
    made = Service(windows)
    made.settings = json.loads(sent.splitlines()[-1])
    yield made
    for _ in range(2):
        windows.run(FLANNELD, "--unregister-service")


def test_it_starts_rotates_its_log_and_stops(windows, service, sim, cluster):
    windows.write(LOG, "x" * 10 * 2**20)
    service.control("StartService")
    service.says("INFO ready")
    assert service.control("QueryServiceStatus")[1] == RUNNING
    assert cluster.published("win1")
    assert windows.path(f"{LOG}.1").stat().st_size == 10 * 2**20
    service.control("StopService")
    assert service.ended() == 0
    service.says("stopped; pods keep their network")
    assert (len(sim.all("Network")), windows.status()["error"]) == (1, "stopped")


def test_a_failure_is_one_that_the_manager_is_told_to_restart(windows, service):
    windows.write("C:/etc/kube-flannel/net-conf.json", "{}")
    service.control("StartService")
    service.says("ERROR")
    # It must die without reporting that it has stopped. Wine, unlike Windows, then does nothing.
    eventually(lambda: b"python" not in windows.run("tasklist").stdout)
    assert service.control("QueryServiceStatus")[1] == RUNNING
    assert "Backend.Type" in windows.status()["error"]
    assert service.settings["2"]["Actions"] == [[1, 1000], [1, 5000], [1, 15000]]


def test_it_stops_while_an_hns_call_hangs(service, sim):
    hanging, released = threading.Event(), threading.Event()

    def hang():
        hanging.set()
        released.wait(120)
        raise ConnectionError  # The caller has gone, and could free no reply.

    sim.before("HcnEnumerateNetworks", hang)
    service.control("StartService")
    assert hanging.wait(60)
    service.control("StopService")
    code = service.ended()
    released.set()
    assert code == 0
    service.says("not waiting for the pass")


def test_by_hand_the_managers_flag_is_explained(windows):
    done = windows.run(FLANNELD, "--run-service", "--kube-subnet-mgr", check=False)
    assert (done.returncode, b"Leave out --run-service" in done.stderr) == (1, True)


def test_its_secrets_are_where_only_administrators_read_them(windows, service):
    flags = [
        "--register-service",
        "--etcd-endpoints=http://me:url-pa55@127.0.0.1:9",
        "--etcd-username=u",
    ]
    windows.run(FLANNELD, *flags, env={"FLANNELD_ETCD_PASSWORD": "etcd-pa55"})
    script = "from flannel.daemon import service; print(service.arguments())"
    arguments = windows.run(PYTHON, "-c", script).stdout
    assert (b"pa55" in arguments, b"--secrets-file" in arguments) == (False, True)
    path = windows.path("C:/etc/flanneld-secrets/flags.json")
    assert json.loads(path.read_text())["etcd-password"] == "etcd-pa55"
    allowed = set(windows.run(PYTHON, "-c", ALLOWED, r"C:\etc\flanneld-secrets").stdout.split())
    assert b"S-1-5-18" in allowed
    assert not {b"S-1-1-0", b"S-1-5-11", b"S-1-5-32-545"} & allowed
    service.control("StartService")
    service.says("etcd at 127.0.0.1:9")
    assert "pa55" not in json.dumps(windows.status()) + windows.path(LOG).read_text()
    windows.run(FLANNELD, "--unregister-service")
    assert not path.parent.exists()
