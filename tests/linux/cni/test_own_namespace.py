"""The node's own namespace is never taken for a pod's, by any of its names."""

from tests.support import calls

STOCK = {"cniVersion": "1.0.0", "name": "cbr0", **calls.stock_conflist()["plugins"][0]}


def test_it_is_refused_and_the_del_after_it_spares_the_nodes_link(node, both_paths):
    node.write_subnet_env()
    bound = node.pod("bound").netns
    node.run(["mount", "--bind", "/proc/self/ns/net", bound])
    for netns in ("/proc/self/ns/net", bound):
        assert "the node's own" in node.plugin("ADD", STOCK, CNI_NETNS=netns).error(4)
        node.plugin("DEL", STOCK, CNI_NETNS=netns).ok()
    if both_paths:
        both_paths.says(f"{bound} is the node's own")
    assert (node.leftovers(), list(node.links())) == ([], ["lo", "eth0"])
