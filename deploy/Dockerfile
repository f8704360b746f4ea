# syntax=docker/dockerfile:1
# From the repository's root:
#   docker build -f deploy/Dockerfile --target cuda -t samedraw:cuda .
#   docker build -f deploy/Dockerfile --target cpu -t samedraw:cpu .

ARG PYTHON_VERSION=3.12
# The RayService's rayVersion must be the same.
ARG RAY_VERSION=2.61.0

FROM python:${PYTHON_VERSION}-bookworm AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .

FROM python:${PYTHON_VERSION}-slim-bookworm AS base
# KubeRay's own probes call wget. Debian drops old versions of its packages, so they cannot be pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends tini wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --create-home samedraw \
    && install --directory --owner samedraw --group samedraw /cache
# All else that is written goes to /tmp and the home folder.
ENV HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    PYTHONUNBUFFERED=1 \
    RAY_USAGE_STATS_ENABLED=0
WORKDIR /home/samedraw
EXPOSE 8000 50051
ENTRYPOINT ["tini", "--", "samedraw", "serve", "--host", "0.0.0.0"]

# In each image torch is the release that its kernels are tested with. It is part of the fingerprint.
FROM base AS cpu
ARG TORCH_VERSION=2.13.0
ARG RAY_VERSION
RUN pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cpu "torch==${TORCH_VERSION}"
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir /wheel/*.whl "ray[serve]==${RAY_VERSION}"
USER 10001:10001

# torch's wheels bring CUDA, NCCL and Triton, and the container runtime mounts the driver.
FROM base AS cuda
ARG TORCH_VERSION=2.11.0
ARG RAY_VERSION
# Triton compiles its launchers in C when it runs.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir "torch==${TORCH_VERSION}"
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    pip install --no-cache-dir /wheel/*.whl "ray[serve]==${RAY_VERSION}"
# Some clusters mount the driver here and leave the loader's cache alone.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001:10001
