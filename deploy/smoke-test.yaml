# Checks traffic between a Linux and a Windows node, both ways. Each Job's containers are its checks:
#   service  the other system's Service, by address
#   dns      the same, by name
#   pod      its pod directly, whose address a headless Service gives
#
#   kubectl apply -f smoke-test.yaml
#   kubectl -n pyflannel-smoke wait --for=condition=complete job --all --timeout=10m
#   kubectl -n pyflannel-smoke logs job/from-windows --all-containers --prefix
#   kubectl delete namespace pyflannel-smoke
apiVersion: v1
kind: Namespace
metadata: {name: pyflannel-smoke}
---
apiVersion: v1
kind: Service
metadata: {name: linux, namespace: pyflannel-smoke}
spec: {selector: {app: linux}, ports: [{port: 8080}]}
---
apiVersion: v1
kind: Service
metadata: {name: linux-pod, namespace: pyflannel-smoke}
spec: {clusterIP: None, selector: {app: linux}, ports: [{port: 8080}]}
---
apiVersion: v1
kind: Service
metadata: {name: windows, namespace: pyflannel-smoke}
spec: {selector: {app: windows}, ports: [{port: 8080}]}
---
apiVersion: v1
kind: Service
metadata: {name: windows-pod, namespace: pyflannel-smoke}
spec: {clusterIP: None, selector: {app: windows}, ports: [{port: 8080}]}
---
apiVersion: v1
kind: Pod
metadata: {name: linux, namespace: pyflannel-smoke, labels: {app: linux}}
spec:
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists, effect: NoSchedule}]
  containers:
    - name: server
      image: registry.k8s.io/e2e-test-images/agnhost:2.53
      args: [netexec, --http-port=8080]
      readinessProbe: {tcpSocket: {port: 8080}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: from-linux, namespace: pyflannel-smoke}
spec:
  backoffLimit: 30 # The other side may still be pulling its image.
  template:
    spec:
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists, effect: NoSchedule}]
      restartPolicy: OnFailure
      containers:
        - name: service
          image: registry.k8s.io/e2e-test-images/agnhost:2.53
          args: [connect, --timeout=10s, "$(WINDOWS_SERVICE_HOST):8080"]
        - name: dns
          image: registry.k8s.io/e2e-test-images/agnhost:2.53
          args: [connect, --timeout=10s, "windows:8080"]
        - name: pod
          image: registry.k8s.io/e2e-test-images/agnhost:2.53
          args: [connect, --timeout=10s, "windows-pod:8080"]
---
apiVersion: v1
kind: Pod
metadata: {name: windows, namespace: pyflannel-smoke, labels: {app: windows}}
spec:
  nodeSelector: {kubernetes.io/os: windows}
  tolerations: [{operator: Exists, effect: NoSchedule}]
  containers:
    - name: server
      image: registry.k8s.io/e2e-test-images/agnhost:2.53
      args: [netexec, --http-port=8080]
      readinessProbe: {tcpSocket: {port: 8080}}
---
apiVersion: batch/v1
kind: Job
metadata: {name: from-windows, namespace: pyflannel-smoke}
spec:
  backoffLimit: 30 # The other side may still be pulling its image.
  template:
    spec:
      nodeSelector: {kubernetes.io/os: windows}
      tolerations: [{operator: Exists, effect: NoSchedule}]
      restartPolicy: OnFailure
      containers:
        - name: service
          image: registry.k8s.io/e2e-test-images/agnhost:2.53
          args: [connect, --timeout=10s, "$(LINUX_SERVICE_HOST):8080"]
        - name: dns
          image: registry.k8s.io/e2e-test-images/agnhost:2.53
          args: [connect, --timeout=10s, "linux:8080"]
        - name: pod
          image: registry.k8s.io/e2e-test-images/agnhost:2.53
          args: [connect, --timeout=10s, "linux-pod:8080"]
