"""Installed launchers, and the server's named pipe."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.support.calls import SUBNET_ENV, environment, reservations
from tests.support.hosts import end
from tests.support.tools import eventually
from tests.support.wine import PYTHON, SCRIPTS

STORE = "C:/var/lib/cni/networks/net"
FLANNEL = {"cniVersion": "1.0.0", "name": "net", "type": "flannel"}
ADDRESS = """
from cni.resident.channel import address_beside
address = address_beside('/run/flannel/subnet.env')
"""
ACCESS_LIST = f"""{ADDRESS}
import win32file as f, win32security as s
pipe = f.CreateFile(address, f.GENERIC_READ, 0, None, f.OPEN_EXISTING, 0, None)
acl = s.GetKernelObjectSecurity(pipe, s.DACL_SECURITY_INFORMATION).GetSecurityDescriptorDacl()
print(address, *(s.ConvertSidToStringSid(acl.GetAce(n)[2]) for n in range(acl.GetAceCount())))
"""
STALL = f"""{ADDRESS}
from cni.pipe import Pipe
from cni.resident import launcher
stalled = Pipe.connect(address, 60)
stalled.sendall(launcher.pack(b'half a frame')[:8])
print(launcher.receive(stalled))
"""


def test_only_system_and_administrators_may_connect(windows, server):
    address, *allowed = windows.run(PYTHON, "-c", ACCESS_LIST).stdout.decode().split()
    assert address.startswith(r"\\.\pipe\ProtectedPrefix\Administrators")
    assert allowed == ["S-1-5-18", "S-1-5-32-544"]
    second = windows.run(rf"{SCRIPTS}\pyflannel.exe", "serve", check=False)
    assert (second.returncode, b"another server has it" in second.stderr) == (1, True)


def test_a_stalled_client_is_dropped_and_holds_up_no_other_call(windows, sim, server):
    sim.add_network("net", "L2Bridge")
    windows.write("C:/run/flannel/subnet.env", SUBNET_ENV)
    first, *calls = (environment("ADD", f"pod{n}", sim.add_namespace()) for n in range(7))
    windows.plugin(FLANNEL, first).ok()  # A directory that appears during a call has it declined.
    with ThreadPoolExecutor(7) as pool:
        stalled = pool.submit(windows.run, PYTHON, "-c", STALL)
        assert len(set(pool.map(lambda env: windows.plugin(FLANNEL, env).address(), calls))) == 6
        assert b"declined" in stalled.result().stdout
    server.says("timed out").until(lambda: server.log().count(" served in ") == 7)


def test_the_del_after_a_killed_launcher_waits_for_its_add(windows, sim, server):
    sim.add_network("net", "L2Bridge")
    windows.write("C:/run/flannel/subnet.env", SUBNET_ENV)
    netns = sim.add_namespace()
    with windows.holding(f"{STORE}/lock") as release, ThreadPoolExecutor() as pool:
        add = windows.begin(FLANNEL, environment("ADD", netns=netns))
        eventually(lambda: "HNSCall" in json.dumps(sim.calls, default=str), 60)
        end(add)
        delete = pool.submit(windows.plugin, FLANNEL, environment("DEL", netns=netns))
        release()
        delete.result().ok()
    server.says("ADD pod1 served").says("DEL pod1 served")
    assert (sim.all("Endpoint"), reservations(windows.path(STORE))) == ([], {})


def test_a_reply_that_is_lost_is_code_11(windows, sim, server):
    sim.add_network("net", "L2Bridge")
    windows.write("C:/run/flannel/subnet.env", SUBNET_ENV)
    # Before it has a handle, which it could not close.
    sim.before("HcnEnumerateNetworks", lambda: windows.kill(server))
    answer = windows.plugin(FLANNEL, environment("DEL", netns=sim.add_namespace()))
    assert "gave no reply" in answer.error(11)
    assert len(sim.calls) == 1
    sim.string_freed()
