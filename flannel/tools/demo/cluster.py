"""The demo's cluster, built with the installed executables as an operator and a runtime would."""

import json
import os
import subprocess
import time
from collections.abc import Mapping
from importlib.metadata import distribution
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from pathlib import Path
from typing import NamedTuple

import yaml

from cni import subnet_env
from flannel.errors import FlannelError, SetupError
from flannel.tools.demo import hosts
from flannel.tools.demo.hosts import Host

DIRECTORY = Path("/run/demo")
NETWORK = IPv4Network("10.244.0.0/16")
VNI, PORT = 4096, 4789

_START_SECONDS = 15


class Node(NamedTuple):
    host: Host
    subnet: IPv4Network

    @property
    def directory(self) -> Path:
        return DIRECTORY / self.host.name

    @property
    def subnet_file(self) -> Path:
        return self.directory / "subnet.env"

    @property
    def log_file(self) -> Path:
        return self.directory / "flanneld.log"


class Pod(NamedTuple):
    host: Host
    node: Node
    plugin: str


def start_nodes(count: int) -> list[Node]:
    nodes = [
        Node(
            hosts.create_on_lan(f"node{n}", IPv4Address(f"192.0.2.{10 + n}")),
            IPv4Network(f"10.244.{n}.0/24"),
        )
        for n in range(1, count + 1)
    ]
    DIRECTORY.mkdir()
    entries = [
        {"name": node.host.name, "publicIP": str(node.host.address), "podCIDR": str(node.subnet)}
        for node in nodes
    ]
    (DIRECTORY / "nodes.yaml").write_text(yaml.safe_dump({"nodes": entries}, sort_keys=False))
    net_conf = {"Network": str(NETWORK), "Backend": {"Type": "vxlan", "VNI": VNI, "Port": PORT}}
    (DIRECTORY / "net-conf.json").write_text(json.dumps(net_conf))
    daemons = [_start_flanneld(node) for node in nodes]
    deadline = time.monotonic() + _START_SECONDS
    for node, daemon in zip(nodes, daemons, strict=True):
        while not node.subnet_file.exists():
            if daemon.poll() is not None or time.monotonic() > deadline:
                log = node.log_file.read_text()
                raise FlannelError(f"flanneld did not come up on {node.host.name}:\n{log}")
            time.sleep(0.02)
    return nodes


def add_flannel_pod(name: str, node: Node) -> Pod:
    """Through the delegate in flannel's stock conflist; flanneld masquerades it."""
    config = {
        "type": "flannel",
        "subnetFile": str(node.subnet_file),
        "dataDir": str(node.directory / "flannel"),
        "ipam": {"dataDir": str(node.directory / "networks")},
        "delegate": {"hairpinMode": True, "isDefaultGateway": True},
    }
    return _add_pod(name, node, config)


def add_overlay_pod(name: str, node: Node, *nat_exceptions: IPv4Address) -> Pod:
    """With the config that a Windows node would have."""
    exceptions = [str(exception) for exception in (NETWORK, *nat_exceptions)]
    nat = {"Type": "OutBoundNAT", "Settings": {"Exceptions": exceptions}}
    store = str(node.directory / "networks")
    config = {
        "type": "win-overlay",
        "mtu": subnet_env.load(str(node.subnet_file)).mtu,
        "ipam": {"type": "host-local", "subnet": str(node.subnet), "dataDir": store},
        "policies": [{"name": "EndpointPolicy", "value": nat}],
    }
    return _add_pod(name, node, config)


def _start_flanneld(node: Node) -> "subprocess.Popen[bytes]":
    node.directory.mkdir()
    command = [
        _executable("flanneld"),
        f"--nodes-file={DIRECTORY / 'nodes.yaml'}",
        f"--net-config-path={DIRECTORY / 'net-conf.json'}",
        f"--subnet-file={node.subnet_file}",
        f"--ipam-dir={node.directory / 'networks'}",
        "--ip-masq",
    ]
    with node.log_file.open("wb") as log:
        env = {**os.environ, "NODE_NAME": node.host.name}
        return node.host.start(command, env=env, stdout=log, stderr=log)


def _add_pod(name: str, node: Node, config: Mapping[str, object]) -> Pod:
    plugin = str(config["type"])
    document = json.dumps({"cniVersion": "1.0.0", "name": f"flannel.{VNI}", **config}, indent=2)
    (node.directory / f"{name}.conf").write_text(document)
    env = {
        **os.environ,
        "CNI_COMMAND": "ADD",
        "CNI_CONTAINERID": name,
        "CNI_NETNS": hosts.create_namespace(name),
        "CNI_IFNAME": "eth0",
    }
    pipe = subprocess.PIPE
    process = node.host.start([_executable(plugin)], env=env, stdin=pipe, stdout=pipe)
    output, _ = process.communicate(document.encode())
    if process.returncode:
        raise FlannelError(f"{plugin} could not attach {name}: {output.decode()}")
    address = IPv4Interface(json.loads(output)["ips"][0]["address"]).ip
    return Pod(Host(name, address), node, plugin)


def _executable(name: str) -> str:
    """The one installed with this package, whatever else on PATH has the name."""
    for file in distribution("pyflannel").files or ():
        if file.name == name:
            return os.path.normpath(file.locate())
    raise SetupError(f"the {name} executable is not installed; install pyflannel with pip")
