# What NetworkPolicy needs to read. See docs/network-policy.md.
# Pods' specs can hold secrets, so never bind this role to the group system:nodes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: pyflannel-network-policy-reader}
rules:
  - {apiGroups: [""], resources: [pods, namespaces], verbs: [list, watch]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, watch]}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: pyflannel-network-policy, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: pyflannel-network-policy-reader}
roleRef:
  {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: pyflannel-network-policy-reader}
subjects: [{kind: ServiceAccount, name: pyflannel-network-policy, namespace: kube-system}]
---
# Kubernetes fills in a token that does not expire, for nodes where flanneld is a service.
apiVersion: v1
kind: Secret
metadata:
  name: pyflannel-network-policy
  namespace: kube-system
  annotations: {kubernetes.io/service-account.name: pyflannel-network-policy}
type: kubernetes.io/service-account-token
