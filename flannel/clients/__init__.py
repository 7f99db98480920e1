"""How to talk to Kubernetes and etcd. Nothing here knows what a lease is."""
