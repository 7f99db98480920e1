apiVersion: v1
kind: ConfigMap
metadata: {name: kube-flannel-cfg, namespace: {{ .Release.Namespace }}}
data:
  # Set: the pods' range. Windows needs this VNI and port on every node.
  net-conf.json: |
    {{- include "pyflannel.netConf" . | nindent 4 }}
  # Linux nodes get these plugins.
  cni-conf.json: |
    {
      "name": "cbr0",
      "cniVersion": "1.0.0",
      "plugins": [
        {"type": "flannel", "capabilities": {"portMappings": true},
         "delegate": {"hairpinMode": true, "isDefaultGateway": true}}
        {{- range .Values.chainedPlugins }},
        {{ toJson . }}
        {{- end }}
      ]
    }
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: pyflannel-env
  namespace: {{ .Release.Namespace }}
  labels: {needed-by: kube-proxy}
data:
  # Set: the Services' range. Cluster DNS is taken to be its tenth address.
  SERVICE_CIDR: {{ quote .Values.serviceCIDR }}
  {{- if .Values.windows.enabled }}
  # Set: the API server's own address and port. On Windows its Service address works only once
  # kube-proxy runs, and kube-proxy needs this network.
  API_SERVER_HOST: {{ required "set windows.apiServer.host to the API server's own address, or windows.enabled=false" .Values.windows.apiServer.host | quote }}
  API_SERVER_PORT: "{{ .Values.windows.apiServer.port }}"
  {{- end }}
