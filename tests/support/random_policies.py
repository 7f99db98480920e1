"""A small cluster's API documents, and changes to them, from a seed."""

import itertools
import random

import msgspec

from flannel.policy import objects

NAMESPACES, PROTOCOLS, PORTS = ("x", "y", "z"), ("TCP", "UDP", "SCTP"), (79, 80, 81, 82, 83)
POD_ADDRESSES = [(f"10.244.{1 + n % 2}.{2 + n}", f"fd00:{1 + n % 2}::{2 + n}") for n in range(8)]
OUTSIDE = ("0.0.0.0", "10.244.1.200", "192.0.2.7", "255.255.255.255", "::", "2001:db8::7")
_BLOCKS = {
    "0.0.0.0/0": ["10.0.0.0/8", "10.244.1.4/32", "0.0.0.0/1", "255.255.255.255/32"],
    "10.244.1.5/16": ["10.244.1.0/24", "10.244.1.0/30", "10.244.2.4/30", "10.244.1.7/29"],
    "10.244.2.3/32": [],
    "192.0.2.0/24": ["192.0.2.7/32"],
    "::/0": ["fd00:1::/64", "fd00:2::5/128", "::/1"],
    "fd00:1::/64": ["fd00:1::4/126"],
}
_KINDS = {
    "pods": (objects.PODS, objects.pod),
    "namespaces": (objects.NAMESPACES, objects.labels),
    "policies": (objects.POLICIES, objects.policy),
}


def converted(kind, document):
    resource, convert = _KINDS[kind]
    return convert(msgspec.convert(document, resource.struct))


class RandomCluster:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self._held = {kind: {} for kind in _KINDS}

    @property
    def documents(self):
        return {kind: list(held.values()) for kind, held in self._held.items()}

    def start(self):
        """Returns the changes, as `Compiler.update` takes them."""
        made = [*map(self._namespace, NAMESPACES), *map(self._pod, range(len(POD_ADDRESSES)))]
        return self._apply([*made, self._finished_twin(), *map(self._policy, range(4))])

    def change(self):
        choose = self._random.choice
        kinds = [
            self._namespace(choose(NAMESPACES)),
            self._pod(choose(range(len(POD_ADDRESSES)))),
            self._policy(choose(range(6))),
        ]
        if held := self._held[kind := choose(["pods", "policies"])]:
            kinds.append((kind, choose(sorted(held)), None))
        return self._apply(self._random.sample(kinds, 2))

    def _apply(self, made):
        changes = {kind: {} for kind in _KINDS}
        for kind, key, document in made:
            self._held[kind].pop(key, None)
            changes[kind][key] = document and converted(kind, document)
            if document:
                self._held[kind][key] = document
        return changes

    def _some(self, choices, most):
        return self._random.sample(choices, self._random.randint(0, min(most, len(choices))))

    def _several(self, make, most):
        return [make() for _ in range(self._random.randint(0, most))]

    def _labels(self):
        return {key: self._random.choice(["1", "2", ""]) for key in self._some("ab", 2)}

    def _namespace(self, name):
        return "namespaces", name, {"metadata": {"name": name, "labels": self._labels()}}

    def _pod(self, number):
        choose, namespace = self._random.choice, NAMESPACES[number % 3]
        names = self._some(list(itertools.product(("http", "dns"), PROTOCOLS)), 4)
        ports = [{"name": n, "containerPort": choose(PORTS), "protocol": p} for n, p in names]
        ips = choose([POD_ADDRESSES[number]] * 4 + [POD_ADDRESSES[number][:1], ()])
        document = {
            "metadata": {"namespace": namespace, "name": f"p{number}", "labels": self._labels()},
            "spec": {
                "nodeName": f"n{1 + number % 2}",
                "hostNetwork": self._random.random() < 0.1,
                "containers": [{"ports": ports[:1]}, {"ports": ports[1:]}],
            },
            "status": {
                "phase": choose(["Running"] * 8 + ["Pending", "Failed"]),
                "podIPs": [{"ip": ip} for ip in ips],
            },
        }
        return "pods", f"{namespace}/p{number}", document

    def _finished_twin(self):
        """It still shows the address that p0 has now."""
        _, _, document = self._pod(0)
        document["metadata"]["name"], document["status"]["phase"] = "twin", "Succeeded"
        return "pods", "x/twin", document

    def _selector(self):
        def expression():
            found = {"key": self._random.choice("ab")}
            found["operator"] = self._random.choice(["In", "NotIn", "Exists", "DoesNotExist"])
            if "In" in found["operator"]:
                found["values"] = self._some(["1", "2", ""], 2) or ["3"]
            return found

        forms = [
            ("matchLabels", self._labels()),
            ("matchExpressions", self._several(expression, 2)),
        ]
        return dict(self._some(forms, 2))

    def _peer(self):
        if self._random.random() < 0.35:
            cidr = self._random.choice(list(_BLOCKS))
            return {"ipBlock": {"cidr": cidr, "except": self._some(_BLOCKS[cidr], 3)}}
        keys = self._some(["podSelector", "namespaceSelector"], 2) or ["podSelector"]
        return {key: self._selector() for key in keys}

    def _port(self):
        choose = self._random.choice
        forms = [{}, {"port": choose(PORTS)}, {"port": 80, "endPort": choose([80, 82])}]
        forms += [{"port": "http"}, {"port": "dns"}]
        return choose(forms) | choose([{}, *({"protocol": each} for each in PROTOCOLS)])

    def _policy(self, number):
        def rule(key):
            return {key: self._several(self._peer, 2), "ports": self._several(self._port, 3)}

        namespace = NAMESPACES[number % 3]
        spec = {
            "podSelector": self._selector(),
            "policyTypes": self._some(["Ingress", "Egress"], 2),
            "ingress": self._several(lambda: rule("from"), 2),
            "egress": self._several(lambda: rule("to"), 2),
        }
        metadata = {"namespace": namespace, "name": f"np{number}"}
        return "policies", f"{namespace}/np{number}", {"metadata": metadata, "spec": spec}
