# From the root of the repository, with the CPU index that PyTorch's install page gives:
#   docker build -f docker/cpu.Dockerfile --build-arg TORCH_INDEX=URL -t raymoe:cpu .
FROM python:3.11.14-slim-bookworm@sha256:65a93d69fa75478d554f4ad27c85c1e69fa184956261b4301ebaf6dbb0a3543d

# raymoe compiles its CPU kernels when it starts, for the processor that it finds, and torch.compile needs g++.
# KubeRay's probes call wget.
# Debian drops a package's old versions from its archive, so pinning them would break the build at each security fix.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 raymoe

# With no TORCH_INDEX, torch comes from pip's own index. That build runs on CPUs too, but brings gigabytes of CUDA.
ARG TORCH_INDEX=""
RUN PIP_INDEX_URL="$TORCH_INDEX" pip install --no-cache-dir torch==2.13.0

COPY pyproject.toml README.md LICENSE /src/
COPY configs /src/configs
COPY framework /src/framework
COPY launch/raymoe_launch /src/launch/raymoe_launch
RUN pip install --no-cache-dir "/src[optuna]" && rm -rf /src

ENV RAY_USAGE_STATS_ENABLED=0
USER 1000:1000
WORKDIR /home/raymoe
CMD ["raymoe", "--help"]
