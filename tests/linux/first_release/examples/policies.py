from ipaddress import ip_address

import hns

client = hns.Client()
(web,) = client.endpoints("web")
block = hns.policy(
    "ACL", Action="Block", Direction="In", Protocols="tcp", LocalPorts=22, Priority=200
)
client.modify_endpoint(web.id, "Add", [block])
port = hns.LoadBalancerPort(protocol=6, external_port=80, internal_port=8080)
vips = [ip_address("10.96.0.80")]
client.create_load_balancer(
    hns.LoadBalancer(endpoint_ids=[web.id], frontend_vips=vips, ports=[port])
)
