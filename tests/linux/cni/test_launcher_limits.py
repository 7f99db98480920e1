"""A launcher keeps to the limits, with the server and without it."""

from tests.support import calls, capped

STOCK = {"cniVersion": "1.0.0", "name": "cbr0", **calls.stock_conflist()["plugins"][0]}


def test_too_much_input_is_refused(node, both_paths):
    node.write_subnet_env()
    assert "limit of 2 MiB" in node.plugin("ADD", STOCK | {"x": "x" * (3 << 20)}).error(6)
    endless = ["sh", "-c", '"$@" < /dev/zero', "sh", *capped.capped([node.bin / "flannel"])]
    done = node.run(endless, env=calls.environment("DEL"), check=False)
    assert "limit of 8 MiB" in calls.Answer(done.returncode, done.stdout, done.stderr).error(6)
    if both_paths:
        both_paths.says("to its launcher: the network config is larger").says("outside the limits")
    assert node.leftovers() == []
