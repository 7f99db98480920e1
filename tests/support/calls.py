"""CNI calls and the configs for them."""

import json
from pathlib import Path
from typing import NamedTuple

import cni

SUBNET_ENV = (
    "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/24\n"
    "FLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n"
)


class Answer(NamedTuple):
    exit_code: int
    stdout: bytes
    stderr: bytes

    def ok(self):
        assert self.exit_code == 0, (self.stdout, self.stderr)
        return json.loads(self.stdout) if self.stdout else None

    def address(self):
        result = self.ok()
        return (result["ip4"]["ip"] if "ip4" in result else result["ips"][0]["address"]).split("/")[
            0
        ]

    def error(self, code):
        """The error's text, once its code is known to be right."""
        error = json.loads(self.stdout)
        assert (self.exit_code, error.get("code")) == (1, code), (error, self.stderr)
        return f"{error['msg']} {error.get('details', '')}"


def environment(command, container="pod1", netns="/run/netns/pod1", **more):
    return {
        "CNI_COMMAND": command,
        "CNI_CONTAINERID": container,
        "CNI_NETNS": netns,
        "CNI_IFNAME": "eth0",
        **more,
    }


def encode(config):
    return config if isinstance(config, bytes) else json.dumps(config).encode()


def in_process(plugin, env, config, client=None):
    # Without a client the interface plugins would change the network that the tests run in.
    assert client or plugin == "host-local"
    return Answer(*cni.run(plugin, env, encode(config), hns_client=client))


def policies(*bodies):
    return [{"name": "EndpointPolicy", "value": body} for body in bodies]


def v2(policy_type, **settings):
    return {"Type": policy_type, "Settings": settings}


def keeping(*containers):
    valid = [{"containerID": container, "ifname": "eth0"} for container in containers]
    return {"cni.dev/valid-attachments": valid}


def reservations(directory):
    files = Path(directory).glob("[0-9a-f]*")
    return {file.name: file.read_bytes().decode().partition("\r\n")[0] for file in files}


def first_plugin(path):
    """A .conf or .conflist, as a runtime would hand it to its first plugin."""
    config = json.loads(path.read_text())
    shared = {key: config[key] for key in ("name", "cniVersion") if key in config}
    return config.get("plugins", [config])[0] | shared


def plugin_type(path):
    """The type that does the attaching: None for flannel's default."""
    config = first_plugin(path)
    return config["delegate"].get("type") if config["type"] == "flannel" else config["type"]


def stock_conflist(version="0.3.1"):
    delegate = {"hairpinMode": True, "isDefaultGateway": True}
    portmap = {"type": "portmap", "capabilities": {"portMappings": True}}
    plugins = [{"type": "flannel", "delegate": delegate}, portmap]
    return {"name": "cbr0", "cniVersion": version, "plugins": plugins}


def generated_conflist():
    """A new node's, in which flannel maps host ports itself."""
    conflist = stock_conflist("1.0.0")
    flannel, portmap = conflist["plugins"]
    return conflist | {"plugins": [flannel | {"capabilities": portmap["capabilities"]}]}
