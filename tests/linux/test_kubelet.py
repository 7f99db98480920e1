"""Two nodes with real kubelet, containerd and kube-proxy, on our daemon and plugins."""

from tests.support.calls import generated_conflist
from tests.support.hosts import source_seen
from tests.support.kubelet import IMAGE, KubeletHost
from tests.support.tools import eventually

CORE = "/api/v1/namespaces/default"
SLICES = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
SERVICE = ("10.96.0.80", 80)


def add_pod(cluster, name, node, ports=()):
    container = {"name": "c", "image": IMAGE, "imagePullPolicy": "Never", "ports": ports}
    spec = {"nodeName": node, "terminationGracePeriodSeconds": 0, "containers": [container]}
    cluster.request("POST", f"{CORE}/pods", {"metadata": {"name": name}, "spec": spec})


def add_service(cluster, address):
    spec = {"clusterIP": SERVICE[0], "ports": [{"port": SERVICE[1], "name": "web"}]}
    cluster.request("POST", f"{CORE}/services", {"metadata": {"name": "web"}, "spec": spec})
    endpoints = {
        "metadata": {"name": "web", "labels": {"kubernetes.io/service-name": "web"}},
        "addressType": "IPv4",
        "endpoints": [{"addresses": [address], "conditions": {"ready": True}}],
        "ports": [{"port": 8000, "name": "web"}],
    }
    cluster.request("POST", SLICES, endpoints)


def leftovers(host):
    found = [name for name, link in host.links().items() if link.get("master") == "cni0"]
    found += [*host.reservations(), *(host.directory / "lib/cni/flannel").iterdir()]
    return found + [line for line in host.rules().splitlines() if "pyflannel-pods" in line]


def test_pods_services_hairpin_and_host_ports(cluster, make_host):
    hosts = [make_host(f"n{number}", 10 + number, KubeletHost) for number in (1, 2)]
    outside, kubelets = make_host("outside", 100), []
    for number, host in enumerate(hosts, 1):
        cluster.add_node(host.name, f"10.244.{number}.0/24")
        host.flanneld("--kube-subnet-mgr", f"--kubeconfig-file={cluster.kubeconfig}", "--ip-masq")
        kubelets.append(host.join(cluster.admin_kubeconfig, generated_conflist()))

    def running(name, index):
        def address():
            return cluster.request("GET", f"{CORE}/pods/{name}")["status"].get("podIP")

        return hosts[index].pod_with(kubelets[index].until(address, 120))

    add_pod(cluster, "web", "n1", [{"containerPort": 8000, "hostPort": 8080}])
    add_pod(cluster, "near", "n1")
    add_pod(cluster, "far", "n2")
    web, near, far = running("web", 0), running("near", 0), running("far", 1)
    add_service(cluster, web.address)
    eventually(
        lambda: all(f"{web.address}:8000" in host.text("iptables-save") for host in hosts), 60
    )

    assert source_seen(far, web) == far.address
    assert source_seen(web, far) == web.address
    for client in (far, near):
        assert source_seen(client, web, via=SERVICE, port=8000) == client.address
    assert source_seen(web, web, via=SERVICE, port=8000) == "10.244.1.1"
    assert source_seen(hosts[1], web, via=SERVICE, port=8000) == "10.244.2.0"
    assert source_seen(outside, web, via=(hosts[0].address, 8080), port=8000) == outside.address
    assert source_seen(hosts[0], web, via=("127.0.0.1", 8080), port=8000) == "10.244.1.1"
    assert source_seen(far, outside) == hosts[1].address

    assert all(map(leftovers, hosts))
    for path in (f"{CORE}/pods", f"{CORE}/services/web", f"{SLICES}/web"):
        cluster.request("DELETE", path)
    eventually(lambda: not any(map(leftovers, hosts)), 90, lambda: list(map(leftovers, hosts)))
