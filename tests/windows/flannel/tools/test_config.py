"""pyflannel.exe config, and a pod attached with what it wrote."""

import json

from hns.testing import documents
from tests.support.calls import environment, first_plugin
from tests.support.wine import SCRIPTS


def test_a_node_set_up_from_generated_files_attaches_a_pod(windows, sim, cluster, start):
    cluster.add_node("win1", "10.244.1.0/24")
    windows.write("C:/etc/admin", cluster.admin_kubeconfig.read_text())
    command = (rf"{SCRIPTS}\pyflannel.exe", "config")
    made = windows.run(*command, r"--kubeconfig=C:\etc\admin", r"--output-dir=C:\etc\made")
    assert "from this host's default route: --node-ip=192.0.2.10" in made.stderr.decode()
    known = (r"--kubeconfig=C:\etc\admin", "--json")
    checked = windows.run(*command, "check", r"C:\etc\made", r"C:\etc\made\net-conf.json", *known)
    assert {each["verdict"] for each in json.loads(checked.stdout)["findings"]} == {"ok"}
    start("--ip-masq", r"--net-config-path=C:\etc\made\net-conf.json").ready()
    config = first_plugin(windows.path("C:/etc/made/10-flannel.conflist"))
    pod = windows.host.pod(sim.add_namespace())
    try:
        added = windows.plugin(config, environment("ADD", pod.name, pod.name))
        assert added.address() == "10.244.1.3"
        (endpoint,) = (each for each in sim.all("Endpoint") if pod.name in each["Name"])
        spared = ["10.96.0.0/16", "10.244.0.0/16"]
        assert documents.settings(endpoint, "OutBoundNAT") == [{"Exceptions": spared}]
    finally:
        windows.host.run("ip -all netns delete")
