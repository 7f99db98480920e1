"""deploy/pyflannel.yaml's containers, as kubelet would start them."""

import re

from tests.support.hosts import LAN_ADDRESS
from tests.support.tools import ROOT

DEPLOY = ROOT / "deploy"


class Manifest:
    def __init__(self, cluster):
        self._documents = cluster.apply(DEPLOY / "pyflannel.yaml")
        # The cluster is shared, and `pyflannel config` would discover this in other tests.
        cluster.request("DELETE", "/api/v1/namespaces/kube-flannel/configmaps/kube-flannel-cfg")
        self.net_conf = self._documents["kube-flannel-cfg"]["data"]["net-conf.json"]
        self._settings = self._documents["pyflannel-env"]["data"] | {"API_SERVER_HOST": LAN_ADDRESS}

    def containers(self, daemon_set, node):
        """Each one's arguments and environment, in the order in which they start."""
        pod = self._documents[daemon_set]["spec"]["template"]["spec"]
        for container in [*pod["initContainers"], *pod["containers"]]:
            env = dict(self._settings) if "envFrom" in container else {}
            for each in container.get("env", []):
                key = each["valueFrom"].get("configMapKeyRef", {}).get("key")
                env[each["name"]] = self._settings[key] if key else node
            words = container.get("command", []) + container.get("args", [])
            yield [re.sub(r"\$\((\w+)\)", lambda m, env=env: env[m[1]], w) for w in words], env
