"""Checks that run the real plugins on a scratch network, and time them."""

import json
import shutil
import statistics
import tempfile
import time
from functools import partial
from typing import Any

import cni
from flannel.tools.selftest.scratch import RANGE, REMOTE_SUBNETS, SUBNET, Scratch, expect

_ROUNDS = 5


def win_overlay(scratch: Scratch) -> dict[str, float]:
    """win-overlay adds and deletes a pod with a cluster's usual policies."""
    return _timed(scratch, "win-overlay")


def win_bridge(scratch: Scratch) -> dict[str, float]:
    """win-bridge adds and deletes a pod with a cluster's usual policies."""
    return _timed(scratch, "win-bridge")


def _timed(scratch: Scratch, plugin: str) -> dict[str, float]:
    """Each command's median, without a process's start-up: what a resident server would take."""
    directory = tempfile.mkdtemp(prefix=scratch.name)
    scratch.afterwards(partial(shutil.rmtree, directory))
    config = json.dumps(_config(scratch.name, plugin, directory)).encode()
    pod = {
        "CNI_CONTAINERID": "pod",
        "CNI_NETNS": str(scratch.new_namespace()),
        "CNI_IFNAME": "eth0",
    }

    def call(command: str) -> float:
        began = time.perf_counter()
        reply = cni.run(plugin, pod | {"CNI_COMMAND": command}, config, hns_client=scratch.client)
        seconds = time.perf_counter() - began
        expect(not reply.exit_code, f"{command} failed: {reply.stdout.decode().strip()}")
        return seconds

    scratch.afterwards(partial(call, "DEL"))
    rounds = [{command: call(command) for command in ("ADD", "DEL")} for _ in range(_ROUNDS)]
    expect(not scratch.client.endpoints(f"pod_{scratch.name}"), "DEL left the endpoint")
    return {
        command: round(1000 * statistics.median(each[command] for each in rounds), 1)
        for command in rounds[0]
    }


def _config(network: str, plugin: str, directory: str) -> dict[str, Any]:
    services = {"DestinationPrefix": str(REMOTE_SUBNETS[-1]), "NeedEncap": True}
    route = {"Type": "SDNRoute", "Settings": services}
    return {
        "cniVersion": "1.0.0",
        "name": network,
        "type": plugin,
        "ipMasqNetwork": str(RANGE),
        "policies": [{"name": "EndpointPolicy", "value": route}],
        "ipam": {"type": "host-local", "subnet": str(SUBNET), "dataDir": directory},
    }
