import pytest

from tests.simulator import model
from tests.support.calls import SUBNET_ENV, environment, in_process, policies, reservations, v2


@pytest.fixture
def call(sim, client, tmp_path):
    sim.add_network("net", "L2Bridge")
    sim.containers = {"pod1", "app1"}
    (tmp_path / "env").write_text(SUBNET_ENV)
    base = {
        "cniVersion": "1.0.0",
        "name": "net",
        "subnetFile": str(tmp_path / "env"),
        "dataDir": str(tmp_path / "records"),
        "ipam": {"dataDir": str(tmp_path)},
    }

    def run(command, container="pod1", netns="none", **keys):
        return in_process("flannel", environment(command, container, netns), base | keys, client)

    return run


def state(sim, directory):
    attached = [endpoint.get("_attached") for endpoint in sim.all("Endpoint")]
    records = [path.name for path in directory.glob("records/*")]
    return attached, list(reservations(directory / "net").values()), records


def test_a_workload_shares_the_sandbox_and_leaves_its_record(call, sim, tmp_path):
    result = call("ADD").ok()
    assert call("ADD", "app1", "container:pod1").ok() == call("ADD").ok() == result
    assert state(sim, tmp_path) == ([["pod1", "app1"]], ["pod1"], ["pod1"])
    call("CHECK", "app1", "container:pod1", prevResult=result).ok()
    for _ in range(2):
        call("DEL", "app1", "container:pod1").ok()
    assert state(sim, tmp_path) == ([["pod1"]], ["pod1"], ["pod1"])
    assert "not in the namespace" in call("CHECK", "app1", "container:pod1").error(100)
    call("DEL").ok()
    assert state(sim, tmp_path) == ([], [], [])


def test_policies_go_out_in_the_v1_spelling(call, sim):
    route = v2("SDNRoute", DestinationPrefix="10.96.0.0/12", NeedEncap=True)
    mapping = {"hostPort": 81, "containerPort": 80, "protocol": "UDP", "hostIP": "0.0.0.0"}
    runtime = {"portMappings": [mapping], "dns": {"options": ["ndots:5"]}}
    answer = call("ADD", delegate={"policies": policies(route)}, runtimeConfig=runtime)
    assert b"no DNS options: ndots:5" in answer.stderr
    assert sim.all("Endpoint")[0]["_v1Policies"] == [
        {"Type": "OutBoundNAT", "ExceptionList": ["10.244.0.0/16"]},
        {"Type": "ROUTE", "DestinationPrefix": "10.96.0.0/12", "NeedEncap": True},
        {"Type": "NAT", "InternalPort": 80, "ExternalPort": 81, "Protocol": "udp"},
    ]


ON_ONE_ADDRESS = {"portMappings": [{"hostPort": 81, "containerPort": 80, "hostIP": "192.0.2.10"}]}


@pytest.mark.parametrize(
    ("where", "keys", "code", "named"),
    [
        (("ghost", "none"), {}, 4, "ghost: no such container"),
        (("app1", "container:pod1"), {}, 4, "that sandbox has no endpoint"),
        (("app1", "container:../x"), {}, 4, "CNI_NETNS"),
        ((), {"delegate": {"apiVersion": 2}}, 4, "not the GUID"),
        ((), {"runtimeConfig": ON_ONE_ADDRESS}, 2, "hostIP 192.0.2.10 needs the v2 API"),
    ],
)
def test_a_refused_add_leaves_nothing(call, sim, tmp_path, where, keys, code, named):
    assert named in call("ADD", *where, **keys).error(code)
    assert state(sim, tmp_path) == ([], [], [])


def test_a_stopped_container_is_still_told_its_address_and_deleted(call, sim, tmp_path):
    address = call("ADD").address()
    sim.containers.clear()
    assert call("ADD", "app1", "container:pod1").address() == address
    call("DEL").ok()
    assert state(sim, tmp_path) == ([], [], [])


def test_the_address_is_kept_while_the_endpoint_cannot_be_deleted(call, sim, tmp_path):
    call("ADD").ok()
    sim.fail("HNSCall DELETE", model.RPC_UNAVAILABLE)
    call("DEL").error(11)
    assert state(sim, tmp_path) == ([[]], ["pod1"], ["pod1"])
