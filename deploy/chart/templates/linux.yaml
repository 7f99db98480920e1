apiVersion: apps/v1
kind: DaemonSet
metadata: {name: pyflannel-linux, namespace: {{ .Release.Namespace }}}
spec:
  selector: {matchLabels: {app: pyflannel-linux}}
  template:
    metadata:
      {{- include "pyflannel.podMetadata" (dict "root" . "app" "pyflannel-linux" "more" .Values.chainedPlugins) | nindent 6 }}
    spec:
      nodeSelector: {kubernetes.io/os: linux}
      {{- include "pyflannel.scheduling" . | nindent 6 }}
      serviceAccountName: flannel
      initContainers:
        - name: install
          image: {{ .Values.images.linux }}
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
          image: {{ .Values.images.linux }}
          command:
            {{- include "pyflannel.flanneld" (dict "root" . "listen" "$(HOST_IP)" "extraArgs" .Values.linux.extraArgs) | nindent 12 }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
          # --serve-cni enters pods' namespaces. Without it, NET_ADMIN and NET_RAW will do.
          securityContext: {privileged: true}
          ports: [{name: metrics, containerPort: {{ .Values.metrics.port }}}]
          {{- $host := ternary "" "host: 127.0.0.1, " .Values.metrics.enabled }}
          readinessProbe: {httpGet: { {{- $host }}port: metrics, path: /readyz}}
          livenessProbe: {httpGet: { {{- $host }}port: metrics, path: /healthz}}
          resources:
            {{- toYaml .Values.linux.resources | nindent 12 }}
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
