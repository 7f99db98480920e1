apiVersion: v2
name: pyflannel
description: Pod networking for mixed Windows and Linux Kubernetes clusters
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.26.0-0"
