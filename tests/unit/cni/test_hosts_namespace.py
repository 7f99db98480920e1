def test_the_hosts_own_hcn_namespace_is_refused(on_hns, sim, tmp_path):
    sim.add_network("net", "Overlay")
    own = sim.add("Namespace", {"Type": "HostDefault"})["ID"]
    ipam = {"type": "host-local", "subnet": "10.244.1.0/24", "dataDir": str(tmp_path)}
    config = {"name": "net", "type": "win-overlay", "ipam": ipam}
    assert "the node's own" in on_hns("ADD", config, CNI_NETNS=own).error(4)
    on_hns("DEL", config, CNI_NETNS=own).ok()
    assert (sim.writes(), list(tmp_path.glob("net/10.*"))) == ([], [])
