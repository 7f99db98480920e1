{{- if .Values.windows.enabled -}}
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: pyflannel-windows, namespace: {{ .Release.Namespace }}}
spec:
  selector: {matchLabels: {app: pyflannel-windows}}
  template:
    metadata:
      {{- include "pyflannel.podMetadata" (dict "root" . "app" "pyflannel-windows" "more" "") | nindent 6 }}
    spec:
      {{- include "pyflannel.hostProcess" . | nindent 6 }}
      serviceAccountName: flannel
      initContainers:
        - name: install
          image: {{ .Values.images.windows }}
          args:
            - pyflannel
            - install
            - --reset
            - --no-service
            - --no-discovery
            - --net-config-path=/etc/kube-flannel/net-conf.json
            - --service-cidr=$(SERVICE_CIDR)
            {{- with .Values.clusterDNS }}
            - {{ print "--dns=" . | quote }}
            {{- end }}
            {{- with .Values.clusterDomain }}
            - {{ print "--domain=" . | quote }}
            {{- end }}
          envFrom: [{configMapRef: {name: pyflannel-env}}]
          volumeMounts: [{name: net-conf, mountPath: /etc/kube-flannel}]
      containers:
        - name: flanneld
          image: {{ .Values.images.windows }}
          # It listens on every address, since HNS moves the node's own to another adapter.
          args:
            {{- include "pyflannel.flanneld" (dict "root" . "listen" "0.0.0.0" "extraArgs" .Values.windows.extraArgs) | nindent 12 }}
          env:
            {{- include "pyflannel.windowsEnv" . | nindent 12 }}
          ports: [{name: metrics, containerPort: {{ .Values.metrics.port }}}]
          readinessProbe: {httpGet: {host: 127.0.0.1, port: metrics, path: /readyz}}
          livenessProbe:
            httpGet: {host: 127.0.0.1, port: metrics, path: /healthz}
            initialDelaySeconds: 60
          volumeMounts: [{name: net-conf, mountPath: /etc/kube-flannel}]
      volumes: [{name: net-conf, configMap: {name: kube-flannel-cfg}}]
{{- end }}
