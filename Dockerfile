# docker build --target cpu|cuda|neuron --tag tokenmill .
ARG PYTHON_IMAGE=python:3.11.13-slim-bookworm@sha256:86adf8dbadc3d6e82ee5dd2c74bec2e1c2467cdad47886280501df722372d2e1
ARG NEURON_IMAGE=public.ecr.aws/neuron/pytorch-inference-neuronx:2.7.0-neuronx-py310-sdk2.25.0-ubuntu22.04
# SageMaker needs 0, since it mounts the model for root.
ARG RUN_AS=1000

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /build
COPY pyproject.toml constraints.txt README.md ./
COPY app app
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /build .


FROM ${NEURON_IMAGE} AS neuron
WORKDIR /build
COPY --from=wheel /build/*.whl ./
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
# The SDK needs the image's own torch, transformers and numpy. Numba, which only the CPU kernels
# use, might ask for another numpy.
RUN pip list --format freeze | grep -iE '^(torch|transformers|numpy|protobuf)==' > kept.txt \
    && pip install --no-cache-dir --no-deps ./tokenmill-*.whl \
    && python -c "import importlib.metadata as m; print(*m.requires('tokenmill'), sep='\n')" \
        | grep -vE '^numba|extra ==' > needed.txt \
    && echo 'psycopg[binary]>=3.2' >> needed.txt \
    && pip install --no-cache-dir --constraint kept.txt --requirement needed.txt \
    && useradd --non-unique --uid 1000 --create-home tokenmill \
    && install --directory --owner 1000 /data /cache /memories
ENV BACKEND=neuron DEFAULT_HOSTNAME=0.0.0.0 PORT=8080 \
    HF_HOME=/data XDG_CACHE_HOME=/cache DATA_DIR=/memories
ARG RUN_AS
USER ${RUN_AS}
WORKDIR /cache
VOLUME ["/data", "/cache", "/memories"]
EXPOSE 8080
HEALTHCHECK --interval=15s --start-period=90m CMD ["python", "-m", "tokenmill.probe"]
ENTRYPOINT ["tokenmill"]
CMD ["serve"]


FROM ${PYTHON_IMAGE} AS base
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home tokenmill \
    && install --directory --owner 1000 /data /cache /memories
WORKDIR /build
COPY --from=wheel /build/*.whl /build/constraints.txt ./
ENV DEFAULT_HOSTNAME=0.0.0.0 PORT=8080 \
    HF_HOME=/data NUMBA_CACHE_DIR=/cache/numba TRITON_CACHE_DIR=/cache/triton DATA_DIR=/memories
VOLUME ["/data", "/cache", "/memories"]
EXPOSE 8080
HEALTHCHECK --interval=15s --start-period=20m CMD ["python", "-m", "tokenmill.probe"]
ENTRYPOINT ["tokenmill"]
CMD ["serve"]


FROM base AS cuda
# torch's wheels bring CUDA 13, for driver 580. Triton builds its launchers with a C compiler.
# hadolint ignore=DL3008,DL3013
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir --constraint constraints.txt \
        "$(echo tokenmill-*.whl)[cuda,otlp,parquet,pictures,postgres,spreadsheets,translate]"
# GKE mounts the driver at that path, and tells the linker nothing.
ENV DEVICE=cuda NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ARG RUN_AS
USER ${RUN_AS}


FROM base AS cpu
ARG TORCH_FLAGS="--index-url https://download.pytorch.org/whl/cpu"
# hadolint ignore=DL3013,SC2086
RUN pip install --no-cache-dir --constraint constraints.txt --no-deps ${TORCH_FLAGS} torch \
    && pip install --no-cache-dir --constraint constraints.txt \
        "$(echo tokenmill-*.whl)[otlp,parquet,pictures,postgres,spreadsheets,translate]"
ARG RUN_AS
USER ${RUN_AS}
