import pytest

from tests.support.calls import environment, in_process


@pytest.fixture
def on_hns(sim, client):
    """Calls a plugin on the simulator, giving each container a namespace of its own."""
    namespaces = {}

    def call(command, config, container="pod1", **env):
        if container not in namespaces:
            namespaces[container] = sim.add_namespace()
        env = environment(command, container, namespaces[container]) | env
        return in_process(config["type"], env, config, client)

    return call
