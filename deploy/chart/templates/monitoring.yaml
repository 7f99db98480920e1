{{- with .Values.metrics }}
{{- if and (or .podMonitor .prometheusRule) (not .enabled) }}
{{- fail "metrics.podMonitor and metrics.prometheusRule need metrics.enabled" }}
{{- end }}
{{- if .podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {name: pyflannel, namespace: {{ $.Release.Namespace }}, labels: {{ toJson .labels }}}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: pyflannel}}
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings: [{sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}]
{{- end }}
{{- if .prometheusRule }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {name: pyflannel, namespace: {{ $.Release.Namespace }}, labels: {{ toJson .labels }}}
spec:
  {{- $.Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}
