# From the repository's root:
#   docker build -f deploy/linux.Dockerfile -t REGISTRY/pyflannel:0.1.0 .
FROM python:3.13-slim-bookworm
# Debian's iptables has programs for both rule systems; flanneld uses the one that the host does.
# patchelf lets `install --with-python` copy this Python to a host that has none.
RUN apt-get update \
    && apt-get install -y --no-install-recommends iptables nftables patchelf \
    && rm -rf /var/lib/apt/lists/*
COPY deploy/requirements-linux.txt /src/
RUN pip install --no-cache-dir --only-binary :all: --require-hashes -r /src/requirements-linux.txt
COPY pyproject.toml README.md /src/
COPY cni /src/cni
COPY flannel /src/flannel
COPY hns /src/hns
COPY vxlan /src/vxlan
RUN pip install --no-cache-dir --no-deps /src && pip check && rm -r /src
CMD ["flanneld"]
