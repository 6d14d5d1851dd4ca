# From the root of the repository: docker build -f docker/cuda.Dockerfile -t raymoe:cuda .
# torch's wheels bring CUDA, NCCL and Triton, and NVIDIA's container toolkit mounts the driver, so the base needs none.
FROM python:3.11.14-slim-bookworm@sha256:65a93d69fa75478d554f4ad27c85c1e69fa184956261b4301ebaf6dbb0a3543d

# Triton compiles its launchers when it first runs a kernel, and torch.compile needs g++. Without the verbs libraries
# and their providers, NCCL passes over InfiniBand and RoCE, and uses TCP. KubeRay's probes call wget.
# Debian drops a package's old versions from its archive, so pinning them would break the build at each security fix.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ gcc ibverbs-providers libc6-dev libibverbs1 librdmacm1 wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 raymoe

RUN pip install --no-cache-dir torch==2.13.0

COPY pyproject.toml README.md LICENSE /src/
COPY configs /src/configs
COPY framework /src/framework
COPY launch/raymoe_launch /src/launch/raymoe_launch
RUN pip install --no-cache-dir "/src[optuna]" && rm -rf /src

# torch's CUDA 13.0 needs driver 580 or later. The container toolkit then refuses an older one by name.
# Some Kubernetes device plugins mount the driver under /usr/local/nvidia.
ENV RAY_USAGE_STATS_ENABLED=0 \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0" \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000:1000
WORKDIR /home/raymoe
CMD ["raymoe", "--help"]
