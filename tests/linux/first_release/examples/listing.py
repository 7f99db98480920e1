import hns

client = hns.Client()
for network in client.networks():
    print(network.name, network.type)
for endpoint in client.endpoints():
    print(endpoint.name, endpoint.ip_configs[0].address)
