{{- if .Values.createNamespace -}}
# pyflannel for a cluster of Linux and Windows nodes, rendered from deploy/chart by `make manifest`.
# Set the four marked values, and the images, which you build from this directory's Dockerfiles.
# See docs/install.md.
# For kube-proxy on Windows alone: kubectl apply --selector needed-by=kube-proxy -f pyflannel.yaml
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Release.Namespace }}
  labels:
    pod-security.kubernetes.io/enforce: privileged
    needed-by: kube-proxy
{{- end }}
