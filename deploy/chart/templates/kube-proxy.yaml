{{- if and .Values.windows.enabled .Values.windows.kubeProxy -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kube-proxy
  namespace: {{ .Release.Namespace }}
  labels: {needed-by: kube-proxy}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: pyflannel-kube-proxy
  labels: {needed-by: kube-proxy}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-proxier"}
subjects: [{kind: ServiceAccount, name: kube-proxy, namespace: {{ .Release.Namespace }}}]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kube-proxy-windows
  namespace: {{ .Release.Namespace }}
  labels: {needed-by: kube-proxy}
spec:
  selector: {matchLabels: {app: kube-proxy-windows}}
  template:
    metadata:
      labels: {app: kube-proxy-windows}
    spec:
      {{- include "pyflannel.hostProcess" . | nindent 6 }}
      serviceAccountName: kube-proxy
      initContainers:
        - name: wait
          image: {{ .Values.images.windows }}
          args: [pyflannel, wait]
        - name: configure
          image: {{ .Values.images.windows }}
          args: [pyflannel, kube-proxy-config, {{ if .Values.networkPolicy.enabled }}--dsr, {{ end }}'--output=C:\run\flannel\kube-proxy.yaml']
      containers:
        - name: kube-proxy
          image: {{ .Values.images.kubeProxy }}
          args: ['--config=C:\run\flannel\kube-proxy.yaml', --hostname-override=$(NODE_NAME)]
          env:
            {{- include "pyflannel.windowsEnv" . | nindent 12 }}
{{- end }}
