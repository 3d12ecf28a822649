# Targets: cuda (the default), cpu, and ray for KubeRay.
FROM python:3.12-slim AS cpu

WORKDIR /opt/gradserve
COPY pyproject.toml README.md ./
COPY client client
COPY compiler compiler
COPY core core
COPY kernels kernels
COPY service service
RUN pip install --no-cache-dir './[server]' \
    && useradd --uid 10001 --create-home gradserve \
    && install -d -o gradserve /var/cache/gradserve /var/lib/gradserve

ENV GRADSERVE_HOST=0.0.0.0 \
    GRADSERVE_PORT=8000 \
    GRADSERVE_DEVICE=cpu \
    GRADSERVE_CACHE_DIR=/var/cache/gradserve \
    GRADSERVE_DATA_DIR=/var/lib/gradserve \
    CUPY_CACHE_DIR=/var/cache/gradserve/cuda \
    NUMBA_CACHE_DIR=/var/cache/gradserve/cpu
USER 10001
VOLUME /var/cache/gradserve /var/lib/gradserve
EXPOSE 8000
# It asks only itself, so it need not trust the certificate. With --tls-client-ca, give it your own.
HEALTHCHECK --interval=15s --timeout=5s --start-period=120s \
    CMD ["python", "-c", "import os, httpx; e = os.environ; s = 's' * bool(e.get('GRADSERVE_TLS_CERT')); httpx.get(f'http{s}://127.0.0.1:{e[\"GRADSERVE_PORT\"]}/health/ready', verify=False, trust_env=False).raise_for_status()"]
ENTRYPOINT ["gradserve"]
CMD ["serve"]

# The CUDA runtime, its compiler and its libraries come as NVIDIA's wheels, which are a fraction of
# a CUDA base image. The NVIDIA Container Toolkit mounts the driver.
FROM cpu AS with-cuda

ARG CUDA=cuda13
USER 0
RUN pip install --no-cache-dir "./[server,${CUDA}]"
USER 10001
# GKE mounts the driver under /usr/local/nvidia, and does not tell the loader so.
ENV GRADSERVE_DEVICE=cuda \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# KubeRay starts Ray itself, and probes it with wget.
FROM with-cuda AS ray

USER 0
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir './[ray]'
USER 10001
HEALTHCHECK NONE
ENTRYPOINT []

FROM with-cuda AS cuda
