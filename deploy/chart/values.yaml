# docs/helm.md explains these values.

podCIDR: 10.244.0.0/16
podCIDRv6: ""  # Makes the Linux nodes dual stack.
serviceCIDR: 10.96.0.0/12
clusterDNS: ""  # For Windows pods. The default is the tenth address of serviceCIDR.
clusterDomain: ""  # For Windows pods. The default is cluster.local.

backend:
  type: vxlan  # Or host-gw.
  vni: 4096
  port: 4789
  mtu: 0  # Of the path between nodes. With 0, each node takes its interface's.
  directRouting: false

enableNFTables: false
natExceptions: []
tunnelSources: []

# What follows the flannel plugin in the conflist of Linux nodes.
chainedPlugins: []

images:
  linux: registry.invalid/pyflannel:0.1.0
  windows: registry.invalid/pyflannel-windows:0.1.0
  kubeProxy: registry.invalid/kube-proxy-windows:v1.34.0
  pullSecrets: []

linux:
  extraArgs: []
  resources: {requests: {cpu: 100m, memory: 80Mi}}

windows:
  enabled: true
  kubeProxy: true
  extraArgs: []
  apiServer: {host: "", port: 6443}

networkPolicy:
  enabled: false

metrics:
  enabled: true  # If false, the port listens only on loopback, for kubelet's probes.
  port: 9653
  # These two need the Prometheus Operator.
  podMonitor: false
  prometheusRule: false
  labels: {}

# Helm cannot make the namespace of its own release, so this is only for `helm template`.
createNamespace: false
