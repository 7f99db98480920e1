import json

import cni

env = {
    "CNI_COMMAND": "ADD",
    "CNI_CONTAINERID": "pod1",
    "CNI_NETNS": "/run/netns/pod1",
    "CNI_IFNAME": "eth0",
}
ipam = {"subnet": "10.244.1.0/24", "dataDir": "networks"}
config = {"cniVersion": "1.0.0", "name": "cbr0", "ipam": ipam}

reply = cni.run("host-local", env, json.dumps(config).encode())
print(json.loads(reply.stdout)["ips"][0]["address"])
