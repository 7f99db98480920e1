"""flanneld.exe finds containerd's CNI config, and running pods follow its NAT exceptions."""

import json

from hns.testing import documents
from tests.support.calls import environment, policies, v2

CONTAINERD = "C:/Program Files/containerd"


def test_a_running_pod_follows_the_conflist_in_containerds_directory(windows, sim, cluster, start):
    def install(exception):
        nat = policies(v2("OutBoundNAT", Exceptions=[exception]))
        delegate = {"type": "win-overlay", "policies": nat}
        config = {"name": "flannel.4096", "type": "flannel", "delegate": delegate}
        windows.write("C:/etc/elsewhere/10-flannel.conf", json.dumps(config))
        return config

    def spared():
        (nat,) = documents.settings(sim.all("Endpoint")[0], "OutBoundNAT")
        return set(nat["Exceptions"])

    section = '[plugins."io.containerd.grpc.v1.cri".cni]'
    toml = windows.path(f"{CONTAINERD}/config.toml")
    windows.write(
        f"{CONTAINERD}/config.toml", f"version = 2\n{section}\nconf_dir = 'C:/etc/elsewhere'\n"
    )
    try:
        cluster.add_node("win1", "10.244.1.0/24")
        config = install("10.96.0.0/12")
        daemon = start("--ip-masq").ready()
    finally:
        toml.unlink()
    windows.plugin(config, environment("ADD", netns=sim.add_namespace())).ok()
    assert spared() == {"10.96.0.0/12", "10.244.0.0/16"}

    install("192.168.0.0/16")

    daemon.until(lambda: spared() == {"192.168.0.0/16", "10.244.0.0/16"})
    assert windows.status()["oldNatPods"] == {}
