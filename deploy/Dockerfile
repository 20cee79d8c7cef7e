# In a clone of the repository: docker build -f deploy/Dockerfile -t prefill-pool .
FROM debian:bookworm-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev python3-dev python3-venv
COPY . /source
# The same version stands in kubernetes/ray-cluster.yaml.
RUN python3 -m venv /opt/pool && /opt/pool/bin/pip install --no-cache-dir /source ray==2.61.0
RUN ls /opt/pool/lib/python3*/site-packages/prefill_pool/kernels/*.so || [ "$(uname -m)" != x86_64 ]

FROM debian:bookworm-slim
# The fonts are for PDFs that bring none, and wget is for KubeRay's probes.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates fonts-dejavu-core fonts-noto-cjk python3 redis-server wget && rm -r /var/lib/apt/lists
COPY --from=build /opt/pool /opt/pool
# The empty file keeps a Ray head from probing cloud metadata addresses. KubeRay starts Ray from a login shell.
RUN useradd --create-home --uid 1000 pool && install -d -o pool /state /models && echo '{}' > /home/pool/ray_bootstrap_config.yaml && ln -s /opt/pool/bin/ray /opt/pool/bin/prefill-pool /usr/local/bin
ENV HOME=/home/pool HF_HOME=/models PREFILL_POOL_STATE_DIR=/state RAY_USAGE_STATS_ENABLED=0 OPENVINO_TELEMETRY_OPTOUT=1
USER 1000
EXPOSE 8000
CMD ["prefill-pool", "serve", "--host", "0.0.0.0"]
