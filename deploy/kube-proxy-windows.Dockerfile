# With your cluster's version:
#   docker buildx build --platform windows/amd64 -f deploy/kube-proxy-windows.Dockerfile \
#       --build-arg VERSION=v1.34.0 -t REGISTRY/kube-proxy-windows:v1.34.0 --push deploy
FROM mcr.microsoft.com/oss/kubernetes/windows-host-process-containers-base-image:v1.0.0
ARG VERSION
ADD https://dl.k8s.io/${VERSION}/bin/windows/amd64/kube-proxy.exe /kube-proxy.exe
ENTRYPOINT ["%CONTAINER_SANDBOX_MOUNT_POINT%/kube-proxy.exe"]
