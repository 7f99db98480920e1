# After `make dist`, on any system, since nothing is run:
#   docker buildx build --platform windows/amd64 -f deploy/windows.Dockerfile \
#       -t REGISTRY/pyflannel-windows:0.1.0 --push dist/windows
FROM mcr.microsoft.com/oss/kubernetes/windows-host-process-containers-base-image:v1.0.0
COPY . /
ENTRYPOINT ["%CONTAINER_SANDBOX_MOUNT_POINT%/python/python.exe", "-I", "-S", "%CONTAINER_SANDBOX_MOUNT_POINT%/run.py"]
