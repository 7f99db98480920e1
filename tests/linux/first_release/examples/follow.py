import flannel

for node, lease in flannel.follow(flannel.KubernetesStore("kubeconfig")):
    print(node, lease.ipv4.subnet if lease else "has gone", flush=True)
