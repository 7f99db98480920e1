apiVersion: v1
kind: ServiceAccount
metadata: {name: flannel, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: pyflannel}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: pyflannel}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: pyflannel}
subjects: [{kind: ServiceAccount, name: flannel, namespace: {{ .Release.Namespace }}}]
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: pyflannel-network-policy}
rules:
  - {apiGroups: [""], resources: [pods, namespaces], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: pyflannel-network-policy}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: pyflannel-network-policy}
subjects: [{kind: ServiceAccount, name: flannel, namespace: {{ .Release.Namespace }}}]
{{- end }}
