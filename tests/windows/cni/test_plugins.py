"""The installed plugins, as Windows programs."""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cni.files import LOCK_SECONDS
from tests.simulator import model
from tests.support.calls import (
    SUBNET_ENV,
    environment,
    first_plugin,
    plugin_type,
    policies,
    reservations,
    v2,
)
from tests.support.tools import corpus_files
from tests.support.wine import PYTHON, SCRIPTS

NETWORK_TYPES = {
    **dict.fromkeys(("win-overlay", "sdnoverlay"), "Overlay"),
    **dict.fromkeys(("win-bridge", "win-l2bridge", "sdnbridge"), "L2Bridge"),
}
STORE = "C:/var/lib/cni/networks/net"
IPAM = {"type": "host-local", "subnet": "10.244.1.0/24"}
HOST_LOCAL = {"cniVersion": "1.0.0", "name": "net", "type": "host-local", "ipam": IPAM}

through_both_paths = pytest.mark.usefixtures("both_paths")


@pytest.mark.parametrize("plugin", ["flannel", "win-overlay", "win-bridge", "sdnoverlay"])
@through_both_paths
def test_a_pods_life(windows, sim, plugin):
    sim.add_network("net", NETWORK_TYPES.get(plugin, "L2Bridge"))
    windows.write("C:/run/flannel/subnet.env", SUBNET_ENV)
    nat = v2("OutBoundNAT", Exceptions=["10.244.0.0/16"])
    key = "AdditionalArgs" if plugin == "sdnoverlay" else "policies"
    keys = {} if plugin == "flannel" else {"ipam": IPAM, key: policies(nat)}
    config, netns = (
        {"cniVersion": "1.1.0", "name": "net", "type": plugin, **keys},
        sim.add_namespace(),
    )

    answer = windows.plugin(config, environment("ADD", netns=netns))

    (endpoint,) = sim.all("Endpoint")
    assert endpoint["HostComputeNamespace"] == netns.upper()
    assert endpoint["Policies"][0] == nat
    assert windows.state_files()[f"{STORE}/{answer.address()}"] == "pod1\r\neth0"
    assert b"\r" not in answer.stdout
    for command in ("STATUS", "CHECK", "DEL"):
        windows.plugin(config | {"prevResult": answer.ok()}, environment(command, netns=netns)).ok()
    assert (sim.all("Endpoint"), reservations(windows.path(STORE))) == ([], {})


@through_both_paths
def test_an_hns_failure_arrives_whole_and_is_undone(windows, sim):
    sim.add_network("net", "Overlay")
    sim.fail("HcnModifyNamespace", model.RPC_UNAVAILABLE)
    env = environment("ADD", netns=sim.add_namespace())
    message = windows.plugin(HOST_LOCAL | {"type": "win-overlay"}, env).error(11)
    assert "HcnModifyNamespace failed with 0x800706BA: Refusé par le simulateur" in message
    assert (sim.all("Endpoint"), reservations(windows.path(STORE))) == ([], {})


@through_both_paths
def test_the_debug_setting_logs_each_request_and_reply(windows, sim):
    env = environment("ADD", netns=sim.add_namespace(), PYFLANNEL_HNS_DEBUG="1")
    lines = windows.plugin(HOST_LOCAL | {"type": "win-overlay"}, env).stderr.decode().splitlines()
    assert [line.split()[2] for line in lines] == [
        "HcnOpenNamespace",
        "0x00000000",
        "HcnQueryNamespaceProperties",
        "0x00000000",
        "HcnEnumerateNetworks",
        "0x00000000",
    ]


def test_an_attachments_lock_is_seen_by_another_process(windows):
    lock = "store.attachment_lock('C:/var/lib/cni/networks', 'net', sys.argv[1], wait=False)"
    take = f"import sys, time; from cni.ipam import store\nwith {lock}: print('locked', flush=True)"
    release = "import os\n while not os.path.exists('C:/run/release'): time.sleep(0.02)"
    holding = take.replace(": print", ":\n print") + f"\n {release}"
    holder = windows.host.daemon(windows.command(PYTHON, "-c", holding, "pod1"), windows.env)
    holder.says("locked")
    refused, other = (windows.run(PYTHON, "-c", take, pod, check=False) for pod in ("pod1", "pod2"))
    windows.write("C:/run/release", "")
    assert (b"BlockingIOError" in refused.stderr, other.returncode, holder.exit_code()) == (
        True,
        0,
        0,
    )


@through_both_paths
def test_a_missing_subnet_env_is_code_11_with_its_path(windows):
    answer = windows.plugin({"name": "net", "type": "flannel"}, environment("ADD"))
    assert "/run/flannel/subnet.env" in answer.error(11)


@through_both_paths
def test_a_third_party_ipam_is_found_as_an_exe_in_cni_path(windows, sim):
    sim.add_network("net", "Overlay")
    windows.path("C:/var/bin").mkdir(parents=True)
    shutil.copy(windows.path("C:/py/Scripts/host-local.exe"), windows.path("C:/var/bin/other.exe"))
    config = HOST_LOCAL | {"type": "win-overlay", "ipam": IPAM | {"type": "other"}}
    env = environment("ADD", netns=sim.add_namespace(), CNI_PATH=rf"{SCRIPTS};C:\var\bin")
    assert windows.plugin(config, env).address() == "10.244.1.2"


@through_both_paths
def test_ipv6_file_names_have_no_colons(windows):
    config = HOST_LOCAL | {"ipam": {"subnet": "2001:db8:1::/64"}}
    windows.plugin(config, environment("ADD")).ok()
    assert reservations(windows.path(STORE)) == {"2001_db8_1__2": "pod1"}
    windows.plugin(config, environment("DEL")).ok()
    assert reservations(windows.path(STORE)) == {}


@through_both_paths
def test_host_local_waits_for_upstreams_lock(windows):
    with windows.holding(f"{STORE}/lock") as release, ThreadPoolExecutor() as pool:
        blocked = [pool.submit(windows.plugin, HOST_LOCAL, environment("ADD", c)) for c in "abcd"]
        deadline = time.monotonic() + LOCK_SECONDS / 4  # Well before a blocked call gives up.
        for _ in range(3):  # Calls that start later, on a store that is free, finish first.
            windows.plugin(HOST_LOCAL | {"name": "free"}, environment("ADD")).ok()
            if time.monotonic() > deadline:
                break
        assert [call.result() for call in blocked if call.done()] == []
        release()
        assert len({call.result().address() for call in blocked}) == 4


def test_the_dll_reports_a_string_that_is_not_freed(windows, sim):
    call = "ctypes.windll.vmcompute.HNSCall('GET', '/globals/version', '', ctypes.byref(out))"
    windows.run(PYTHON, "-c", f"import ctypes; out = ctypes.c_void_p(); {call}")
    assert sim.leaks() == ["1 strings"]
    sim.string_freed()


@pytest.mark.parametrize(
    "path", corpus_files("configs/*.conf*", lambda path: plugin_type(path) in NETWORK_TYPES)
)
@through_both_paths
def test_shipped_configs_attach_a_pod(windows, sim, path):
    config, netns = first_plugin(path), sim.add_namespace()
    ipam = config.get("ipam", IPAM)
    subnets = [each[0]["subnet"] for each in ipam.get("ranges", [[ipam]])]
    sim.add_network(config["name"], NETWORK_TYPES[plugin_type(path)], *subnets)
    windows.write("C:/run/flannel/subnet.env", SUBNET_ENV)

    address = windows.plugin(config, environment("ADD", netns=netns)).address()

    (endpoint,) = sim.all("Endpoint")
    assert endpoint["IpConfigurations"][0]["IpAddress"] == address
    assert len(endpoint["IpConfigurations"]) == len(subnets)
    assert endpoint["HostComputeNamespace"] == netns.upper()
    sent = json.dumps(endpoint["Policies"])
    for prefix in re.findall(r'"([\da-f:.]+/\d+|127\.0\.0\.0)"', path.read_text()):
        assert prefix in subnets or prefix in sent
    windows.plugin(config, environment("DEL", netns=netns)).ok()
    assert sim.all("Endpoint") == []
