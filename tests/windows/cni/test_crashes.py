"""A real Windows process, killed as HNS finishes each of its writes."""

from itertools import count

from hns.testing.service import WRITE
from tests.support.calls import SUBNET_ENV, environment
from tests.support.hosts import Daemon
from tests.support.wine import SCRIPTS

FLANNEL = {"cniVersion": "1.0.0", "name": "net", "type": "flannel"}


def test_the_del_after_a_killed_server_leaves_nothing(windows, sim, launching):
    sim.add_network("net", "L2Bridge")
    windows.write("C:/run/flannel/subnet.env", SUBNET_ENV)
    windows.plugin(FLANNEL, environment("ADD", "live", sim.add_namespace())).ok()
    namespace = sim.add_namespace()

    def call(command):
        return windows.plugin(FLANNEL, environment(command, "victim", namespace))

    def everything():
        files = {path: text for path, text in windows.state_files().items() if "last_" not in path}
        return files, sim.all("Endpoint")

    def kill_during(command, number):
        server = Daemon(windows.command(rf"{SCRIPTS}\pyflannel.exe", "serve"), windows.env)
        writes = count(1)
        sim.on_reply = lambda name: (
            WRITE.match(name) and next(writes) == number and windows.kill(server)
        )
        try:
            server.says("serving")
            assert "gave no reply" in call(command).error(11)
        finally:
            windows.kill(server)
        sim.forget_caller()

    before = everything()
    for command, number in [("ADD", 1), ("ADD", 2), ("DEL", 1), ("DEL", 2)]:
        if command == "DEL":
            call("ADD").ok()
        kill_during(command, number)
        assert everything() != before
        call("DEL").ok()
        assert everything() == before
