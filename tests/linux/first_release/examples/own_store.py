import queue
from ipaddress import ip_address, ip_network

import flannel


class MyStore(flannel.Store):
    def __init__(self):
        peer = flannel.Claim(ip_network("10.244.2.0/24"), ip_address("192.0.2.12"))
        self.leases = {
            "me": flannel.Lease(flannel.Claim(ip_network("10.244.1.0/24"))),
            "peer": flannel.Lease(peer, backend_type="host-gw"),
        }
        self.changes = queue.Queue()  # Of {node: lease}, or {node: None} for one that has gone.

    def watch(self):
        yield flannel.Update(dict(self.leases), is_complete=True)
        while True:
            yield flannel.Update(self.changes.get())

    def publish(self, node, lease):
        self.leases[node] = lease
        print(node, "is at", lease.ipv4.public_ip, flush=True)


net_conf = {"Network": "10.244.0.0/16", "Backend": {"Type": "host-gw"}}
flannel.run(MyStore(), "me", net_conf, flannel.Options(ip_masq=True))
