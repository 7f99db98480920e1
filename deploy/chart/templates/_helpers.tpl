{{- define "pyflannel.netConf" -}}
{{- $backend := dict "Type" .Values.backend.type }}
{{- with .Values.backend }}
  {{- if eq .type "vxlan" }}
    {{- $isForWindows := and (ge (int .vni) 4096) (le (int .vni) 65535) (eq (int .port) 4789) (not .directRouting) }}
    {{- if and $.Values.windows.enabled (not $isForWindows) }}
      {{- fail "Windows needs backend.vni from 4096 to 65535, backend.port 4789 and no backend.directRouting; or set windows.enabled=false" }}
    {{- end }}
    {{- $backend = merge $backend (dict "VNI" (int .vni) "Port" (int .port)) }}
    {{- if .mtu }}{{ $_ := set $backend "MTU" (int .mtu) }}{{ end }}
    {{- if .directRouting }}{{ $_ := set $backend "DirectRouting" true }}{{ end }}
  {{- else if or .mtu .directRouting $.Values.tunnelSources }}
    {{- fail "backend.mtu, backend.directRouting and tunnelSources have no effect with host-gw" }}
  {{- end }}
{{- end }}
{{- $conf := dict "Network" .Values.podCIDR "Backend" $backend }}
{{- with .Values.podCIDRv6 }}{{ $conf = merge $conf (dict "EnableIPv6" true "IPv6Network" .) }}{{ end }}
{{- if .Values.enableNFTables }}{{ $_ := set $conf "EnableNFTables" true }}{{ end }}
{{- with .Values.natExceptions }}{{ $_ := set $conf "NATExceptions" . }}{{ end }}
{{- with .Values.tunnelSources }}{{ $_ := set $conf "TunnelSources" . }}{{ end }}
{{- toPrettyJson $conf }}
{{- end }}

{{- define "pyflannel.podMetadata" -}}
{{- /* flanneld follows natExceptions and tunnelSources as it runs, so they restart no pod. */ -}}
{{- $v := .root.Values -}}
{{- $settings := pick $v "podCIDR" "podCIDRv6" "serviceCIDR" "backend" "enableNFTables" -}}
labels: {app: {{ .app }}, app.kubernetes.io/name: pyflannel}
annotations:
  checksum/settings: {{ toJson (list $settings .more) | sha256sum | trunc 16 | quote }}
  {{- if $v.metrics.enabled }}
  prometheus.io/scrape: "true"
  prometheus.io/port: "{{ $v.metrics.port }}"
  {{- end }}
{{- end }}

{{- define "pyflannel.scheduling" -}}
hostNetwork: true
priorityClassName: system-node-critical
tolerations: [{operator: Exists}]
{{- with .Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "pyflannel.hostProcess" -}}
nodeSelector: {kubernetes.io/os: windows}
{{ include "pyflannel.scheduling" . }}
securityContext:
  windowsOptions: {hostProcess: true, runAsUserName: 'NT AUTHORITY\SYSTEM'}
{{- end }}

{{- define "pyflannel.windowsEnv" -}}
- {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
- name: KUBERNETES_SERVICE_HOST
  valueFrom: {configMapKeyRef: {name: pyflannel-env, key: API_SERVER_HOST}}
- name: KUBERNETES_SERVICE_PORT
  valueFrom: {configMapKeyRef: {name: pyflannel-env, key: API_SERVER_PORT}}
{{- end }}

{{- define "pyflannel.flanneld" -}}
- flanneld
- --kube-subnet-mgr
- --ip-masq
- --serve-cni
- --report-status
- --healthz-ip={{ ternary .listen "127.0.0.1" .root.Values.metrics.enabled }}
- --healthz-port={{ .root.Values.metrics.port }}
{{- if .root.Values.networkPolicy.enabled }}
- --network-policy
{{- end }}
{{- range .extraArgs }}
- {{ quote . }}
{{- end }}
{{- end }}
