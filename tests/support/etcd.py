"""A real etcd on the LAN, read and written with etcdctl."""

import base64
import itertools
import json

from tests.support.hosts import LAN_ADDRESS, Daemon, end, run
from tests.support.tools import program

PREFIX = "/coreos.com/network"
_ports = itertools.count(23790, 2)


class Etcd:
    def __init__(self, directory, cleanup, *flags, scheme="http", ctl_flags=()):
        self.port = next(_ports)
        self.url, self._cleanup = f"{scheme}://{LAN_ADDRESS}:{self.port}", cleanup
        self._command = [
            program("etcd"),
            f"--data-dir={directory}/etcd{self.port}",
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls=http://127.0.0.1:{self.port + 1}",
            *("--heartbeat-interval=10", "--election-timeout=100"),
            *flags,
        ]
        self._ctl = [program("etcdctl"), f"--endpoints={self.url}", *ctl_flags]
        self.flag = f"--etcd-endpoints={self.url}"
        self.start()

    def start(self):
        self._server = Daemon(self._command, {})
        self._cleanup.callback(end, self._server.process)
        self._server.says("serving ")

    def kill(self):
        end(self._server.process)

    def ctl(self, *arguments, **options):
        output = run([*self._ctl, "-w", "json", *arguments], env={"ETCDCTL_API": "3"}, **options)
        return json.loads(output.stdout) if output.stdout.startswith(b"{") else None

    def configure(self, net_conf):
        self.ctl("put", f"{PREFIX}/config", json.dumps(net_conf))

    def put(self, name, value, seconds=None):
        lease = [f"--lease={self.ctl('lease', 'grant', seconds)['ID']:x}"] if seconds else []
        text = value if isinstance(value, str) else json.dumps(value)
        self.ctl("put", *lease, f"{PREFIX}/subnets/{name}", text)

    def delete(self, name):
        self.ctl("del", f"{PREFIX}/subnets/{name}")

    def entries(self):
        found = self.ctl("get", "--prefix", f"{PREFIX}/subnets/").get("kvs", [])
        return {base64.b64decode(each["key"]).decode().rpartition("/")[2]: each for each in found}

    def leases(self):
        return {
            name: base64.b64decode(each["value"]).decode() for name, each in self.entries().items()
        }

    def seconds_left(self, name):
        lease = self.entries()[name].get("lease")
        return lease and self.ctl("lease", "timetolive", f"{lease:x}")["ttl"]


def value(public_ip, mac=None):
    data = {"BackendData": {"VNI": 4096, "VtepMAC": mac}} if mac else {}
    backend = "vxlan" if mac else "host-gw"
    return {"PublicIP": public_ip, "PublicIPv6": None, "BackendType": backend, **data}
