---
# Source: pyflannel/templates/namespace.yaml
# pyflannel for a cluster of Linux and Windows nodes, rendered from deploy/chart by `make manifest`.
# Set the four marked values, and the images, which you build from this directory's Dockerfiles.
# See docs/install.md.
# For kube-proxy on Windows alone: kubectl apply --selector needed-by=kube-proxy -f pyflannel.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: kube-flannel
  labels:
    pod-security.kubernetes.io/enforce: privileged
    needed-by: kube-proxy

---
# Source: pyflannel/templates/kube-proxy.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kube-proxy
  namespace: kube-flannel
  labels: {needed-by: kube-proxy}
---
# Source: pyflannel/templates/rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata: {name: flannel, namespace: kube-flannel}
---
# Source: pyflannel/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata: {name: kube-flannel-cfg, namespace: kube-flannel}
data:
  # Set: the pods' range. Windows needs this VNI and port on every node.
  net-conf.json: |
    {
      "Backend": {
        "Port": 4789,
        "Type": "vxlan",
        "VNI": 4096
      },
      "Network": "10.244.0.0/16"
    }
  # Linux nodes get these plugins.
  cni-conf.json: |
    {
      "name": "cbr0",
      "cniVersion": "1.0.0",
      "plugins": [
        {"type": "flannel", "capabilities": {"portMappings": true},
         "delegate": {"hairpinMode": true, "isDefaultGateway": true}}
      ]
    }
---
# Source: pyflannel/templates/config.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: pyflannel-env
  namespace: kube-flannel
  labels: {needed-by: kube-proxy}
data:
  # Set: the Services' range. Cluster DNS is taken to be its tenth address.
  SERVICE_CIDR: "10.96.0.0/12"
  # Set: the API server's own address and port. On Windows its Service address works only once
  # kube-proxy runs, and kube-proxy needs this network.
  API_SERVER_HOST: "api-server.invalid"
  API_SERVER_PORT: "6443"

---
# Source: pyflannel/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: pyflannel}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
# Source: pyflannel/templates/kube-proxy.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: pyflannel-kube-proxy
  labels: {needed-by: kube-proxy}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-proxier"}
subjects: [{kind: ServiceAccount, name: kube-proxy, namespace: kube-flannel}]
---
# Source: pyflannel/templates/rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: pyflannel}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: pyflannel}
subjects: [{kind: ServiceAccount, name: flannel, namespace: kube-flannel}]

---
# Source: pyflannel/templates/kube-proxy.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-proxy-windows
  namespace: kube-flannel
  labels: {needed-by: kube-proxy}
spec:
  selector: {matchLabels: {app: kube-proxy-windows}}
  template:
    metadata:
      labels: {app: kube-proxy-windows}
    spec:
      nodeSelector: {kubernetes.io/os: windows}
      hostNetwork: true
      priorityClassName: system-node-critical
      tolerations: [{operator: Exists}]
      securityContext:
        windowsOptions: {hostProcess: true, runAsUserName: 'NT AUTHORITY\SYSTEM'}
      serviceAccountName: kube-proxy
      initContainers:
        - name: wait
          image: registry.invalid/pyflannel-windows:0.1.0
          args: [pyflannel, wait]
        - name: configure
          image: registry.invalid/pyflannel-windows:0.1.0
          args: [pyflannel, kube-proxy-config, '--output=C:\run\flannel\kube-proxy.yaml']
      containers:
        - name: kube-proxy
          image: registry.invalid/kube-proxy-windows:v1.34.0
          args: ['--config=C:\run\flannel\kube-proxy.yaml', --hostname-override=$(NODE_NAME)]
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - name: KUBERNETES_SERVICE_HOST
              valueFrom: {configMapKeyRef: {name: pyflannel-env, key: API_SERVER_HOST}}
            - name: KUBERNETES_SERVICE_PORT
              valueFrom: {configMapKeyRef: {name: pyflannel-env, key: API_SERVER_PORT}}

---
# Source: pyflannel/templates/linux.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: pyflannel-linux, namespace: kube-flannel}
spec:
  selector: {matchLabels: {app: pyflannel-linux}}
  template:
    metadata:
      labels: {app: pyflannel-linux, app.kubernetes.io/name: pyflannel}
      annotations:
        checksum/settings: "b24cd7a62e05068d"
        prometheus.io/scrape: "true"
        prometheus.io/port: "9653"
    spec:
      nodeSelector: {kubernetes.io/os: linux}
      hostNetwork: true
      priorityClassName: system-node-critical
      tolerations: [{operator: Exists}]
      serviceAccountName: flannel
      initContainers:
        - name: install
          image: registry.invalid/pyflannel:0.1.0
          command:
            - pyflannel
            - install
            - --reset
            - --no-service
            - --with-python
            - --no-discovery
            - --net-config-path=/etc/kube-flannel/net-conf.json
            - --service-cidr=$(SERVICE_CIDR)
          envFrom: [{configMapRef: {name: pyflannel-env}}]
          volumeMounts:
            # At the host's own path, since the launchers name it.
            - {name: plugins, mountPath: /opt/cni/bin}
            - {name: conflists, mountPath: /etc/cni/net.d}
            - {name: net-conf, mountPath: /etc/kube-flannel}
      containers:
        - name: flanneld
          image: registry.invalid/pyflannel:0.1.0
          command:
            - flanneld
            - --kube-subnet-mgr
            - --ip-masq
            - --serve-cni
            - --report-status
            - --healthz-ip=$(HOST_IP)
            - --healthz-port=9653
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          # --serve-cni enters pods' namespaces. Without it, NET_ADMIN and NET_RAW will do.
          securityContext: {privileged: true}
          ports: [{name: metrics, containerPort: 9653}]
          readinessProbe: {httpGet: {port: metrics, path: /readyz}}
          livenessProbe: {httpGet: {port: metrics, path: /healthz}}
          resources:
            requests:
              cpu: 100m
              memory: 80Mi
          volumeMounts:
            - {name: run, mountPath: /run/flannel}
            # The sweep for dead pods needs this. Mount any other dataDir of the conflist too.
            - {name: state, mountPath: /var/lib/cni}
            - {name: net-conf, mountPath: /etc/kube-flannel}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            # For `pyflannel doctor`.
            - {name: plugins, mountPath: /opt/cni/bin, readOnly: true}
            - {name: conflists, mountPath: /etc/cni/net.d, readOnly: true}
      volumes:
        - {name: plugins, hostPath: {path: /opt/cni/bin, type: DirectoryOrCreate}}
        - {name: conflists, hostPath: {path: /etc/cni/net.d, type: DirectoryOrCreate}}
        - {name: run, hostPath: {path: /run/flannel, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: /var/lib/cni, type: DirectoryOrCreate}}
        - {name: xtables-lock, hostPath: {path: /run/xtables.lock, type: FileOrCreate}}
        - {name: net-conf, configMap: {name: kube-flannel-cfg}}

---
# Source: pyflannel/templates/windows.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: pyflannel-windows, namespace: kube-flannel}
spec:
  selector: {matchLabels: {app: pyflannel-windows}}
  template:
    metadata:
      labels: {app: pyflannel-windows, app.kubernetes.io/name: pyflannel}
      annotations:
        checksum/settings: "24ee0de9ea3b73f5"
        prometheus.io/scrape: "true"
        prometheus.io/port: "9653"
    spec:
      nodeSelector: {kubernetes.io/os: windows}
      hostNetwork: true
      priorityClassName: system-node-critical
      tolerations: [{operator: Exists}]
      securityContext:
        windowsOptions: {hostProcess: true, runAsUserName: 'NT AUTHORITY\SYSTEM'}
      serviceAccountName: flannel
      initContainers:
        - name: install
          image: registry.invalid/pyflannel-windows:0.1.0
          args:
            - pyflannel
            - install
            - --reset
            - --no-service
            - --no-discovery
            - --net-config-path=/etc/kube-flannel/net-conf.json
            - --service-cidr=$(SERVICE_CIDR)
          envFrom: [{configMapRef: {name: pyflannel-env}}]
          volumeMounts: [{name: net-conf, mountPath: /etc/kube-flannel}]
      containers:
        - name: flanneld
          image: registry.invalid/pyflannel-windows:0.1.0
          # It listens on every address, since HNS moves the node's own to another adapter.
          args:
            - flanneld
            - --kube-subnet-mgr
            - --ip-masq
            - --serve-cni
            - --report-status
            - --healthz-ip=0.0.0.0
            - --healthz-port=9653
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - name: KUBERNETES_SERVICE_HOST
              valueFrom: {configMapKeyRef: {name: pyflannel-env, key: API_SERVER_HOST}}
            - name: KUBERNETES_SERVICE_PORT
              valueFrom: {configMapKeyRef: {name: pyflannel-env, key: API_SERVER_PORT}}
          ports: [{name: metrics, containerPort: 9653}]
          readinessProbe: {httpGet: {host: 127.0.0.1, port: metrics, path: /readyz}}
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /healthz}
            initialDelaySeconds: 60
          volumeMounts: [{name: net-conf, mountPath: /etc/kube-flannel}]
      volumes: [{name: net-conf, configMap: {name: kube-flannel-cfg}}]
