# From the repository's root: docker build -f k8s/Dockerfile --target cuda -t ktray:cuda .
# The targets are cpu and cuda. Either runs `ktray serve` by itself, or a Ray node under KubeRay.

ARG PYTHON=3.11
ARG TORCH=2.13.0

FROM python:${PYTHON}-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_ROOT_USER_ACTION=ignore


FROM base AS wheel
# Debian removes superseded versions, so a pinned one would stop building.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY CMakeLists.txt README.md pyproject.toml ./
COPY kernels kernels
COPY ktray ktray
# The wheel holds the kernels of every instruction set, so the image is not tied to the processor that builds it.
RUN pip wheel --no-deps --wheel-dir /wheels .


FROM base AS runtime
# KubeRay's own probes need wget. Without the file in the home folder, Ray asks cloud-metadata addresses where it runs.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --create-home ktray \
    && echo '{}' > /home/ktray/ray_bootstrap_config.yaml \
    && install -d -o ktray -g ktray /cache /models
# docs/deployment.md explains Ray's variables. The others keep downloads and compiled kernels in /cache.
ENV HOME=/home/ktray \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    RAY_ENABLE_UV_RUN_RUNTIME_ENV=0 \
    RAY_AUTH_MODE=token \
    RAY_worker_niceness=0 \
    RAY_memory_monitor_refresh_ms=0 \
    RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=ktray.api.stalls.proxy_middleware \
    RAY_preload_python_modules=ktray.cluster.worker_setup \
    XDG_CACHE_HOME=/cache \
    FLASHINFER_WORKSPACE_BASE=/cache \
    CUDA_CACHE_PATH=/cache/cuda
WORKDIR /home/ktray
EXPOSE 8000
# Ray's actors outlive their parents unless an init reaps the orphans.
ENTRYPOINT ["tini", "--", "ktray"]
CMD ["--help"]


FROM runtime AS cuda
ARG TORCH
# GPU kernels are compiled at the first start, for the card at hand. On Hopper, the nvcc from a wheel needs g++.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/* \
    && pip install "torch==${TORCH}"
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install "torch==${TORCH}" "$(echo /wheels/*.whl)[cuda]"
# `utility` brings nvidia-smi, by which ktray finds the GPUs. Some device plugins, such as GKE's, mount the driver
# under /usr/local/nvidia and leave the paths to the image.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=${PATH}:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000:1000


FROM runtime AS cpu
ARG TORCH
RUN pip install --index-url https://download.pytorch.org/whl/cpu "torch==${TORCH}"
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install /wheels/*.whl
USER 1000:1000
