"""deploy/pyflannel.yaml's containers, as kubelet would start them."""

import json
import re

from tests.support.hosts import LAN_ADDRESS, run
from tests.support.tools import ROOT, installed

DEPLOY = ROOT / "deploy"


def helm_template(values=None, **options):
    """With the manifest's values, and these on top."""
    command = [installed("helm") / "bin/helm", "template", "pyflannel", DEPLOY / "chart"]
    command += ["--namespace=kube-flannel", "--values", DEPLOY / "manifest-values.yaml"]
    return run([*command, "--values=-"], input=json.dumps(values or {}).encode(), **options)


class Manifest:
    def __init__(self, cluster, path=DEPLOY / "pyflannel.yaml"):
        self._documents = cluster.apply(path)
        # The cluster is shared, and `pyflannel config` would discover this in other tests.
        cluster.request("DELETE", "/api/v1/namespaces/kube-flannel/configmaps/kube-flannel-cfg")
        self.files = self._documents["kube-flannel-cfg"]["data"]
        self.net_conf = self.files["net-conf.json"]
        self._settings = self._documents["pyflannel-env"]["data"] | {"API_SERVER_HOST": LAN_ADDRESS}

    def containers(self, daemon_set, node, host_ip=None):
        """Each one's arguments and environment, in the order in which they start."""
        pod = self._documents[daemon_set]["spec"]["template"]["spec"]
        for container in [*pod["initContainers"], *pod["containers"]]:
            env = dict(self._settings) if "envFrom" in container else {}
            for each in container.get("env", []):
                key = each["valueFrom"].get("configMapKeyRef", {}).get("key")
                field = each["valueFrom"].get("fieldRef", {}).get("fieldPath")
                fields = {"spec.nodeName": node, "status.hostIP": host_ip}
                env[each["name"]] = self._settings[key] if key else fields[field]
            words = container.get("command", []) + container.get("args", [])
            yield [re.sub(r"\$\((\w+)\)", lambda m, env=env: env[m[1]], w) for w in words], env
