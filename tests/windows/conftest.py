import pytest

from tests.simulator import server
from tests.support.hosts import Host
from tests.support.wine import Windows


@pytest.fixture(scope="session")
def booted(lan, wheel, tmp_path_factory):
    host = Host("win1", "192.0.2.10", tmp_path_factory.mktemp("windows"))
    with host.cleanup:
        yield Windows(host, wheel)


@pytest.fixture
def windows(booted, sim):
    with server.serving(sim, booted.host) as port:
        booted.env[server.PORT_VARIABLE] = str(port)
        yield booted
    booted.forget_state()
