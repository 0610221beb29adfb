# Targets: operator, store, serve, build, warboy and rngd. `make images` builds them all.
#
# Dependencies come first and depend on their lock alone. Our source is the small last layer.
# Every image runs as any numeric user, and needs no writable folder but /tmp. USER is set because torch
# asks for the user's name, which /etc/passwd lacks for an ID that the cluster has assigned.

ARG BASE=python:3.11-slim-bookworm
# Warboy's SDK runs on nothing newer.
ARG WARBOY_BASE=python:3.10-slim-bookworm
# It signs artifacts and verifies them.
ARG COSIGN=ghcr.io/sigstore/cosign/cosign:v3.0.4


FROM ${COSIGN} AS cosign


FROM ${BASE} AS package
ARG PIP_INDEX_URL
ARG UV_OPTIONS=--no-cache
COPY locks/uv.txt /tmp/
RUN python3 -m pip install --cert /etc/ssl/certs/ca-certificates.crt --no-cache-dir --target /uv -r /tmp/uv.txt
COPY . /source
RUN /uv/bin/uv pip install --system-certs ${UV_OPTIONS} --python python3 --no-deps --target /app \
      --refresh-package quantfleet /source \
 && sed -i '1c#!/opt/venv/bin/python' /app/bin/* \
 && python3 -m compileall -q --invalidation-mode unchecked-hash /app


FROM ${BASE} AS base
ENV PATH=/opt/venv/bin:/app/bin:$PATH PYTHONPATH=/app PYTHONUNBUFFERED=1 HOME=/tmp USER=quantfleet
COPY locks/uv.txt hack/image/install-lock /opt/locks/


FROM base AS operator-dependencies
COPY locks/operator.txt /opt/locks/
ARG PIP_INDEX_URL
ARG UV_OPTIONS=--no-cache
RUN sh /opt/locks/install-lock operator ${UV_OPTIONS}


FROM operator-dependencies AS store-dependencies
RUN apt-get update \
 && apt-get install -y --no-install-recommends docker-registry \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/*


FROM base AS serve-dependencies
COPY locks/serve.txt /opt/locks/
ARG PIP_INDEX_URL
ARG UV_OPTIONS=--no-cache
RUN sh /opt/locks/install-lock serve ${UV_OPTIONS}


FROM serve-dependencies AS build-dependencies
COPY locks/build.txt /opt/locks/
ARG PIP_INDEX_URL
ARG UV_OPTIONS=--no-cache
# The CPU build of torch is gigabytes smaller, and exporting a model needs no GPU. torchvision must
# come from the same source, or timm cannot be imported.
ARG TORCH_OPTIONS=--torch-backend=cpu
RUN sh /opt/locks/install-lock build ${UV_OPTIONS} ${TORCH_OPTIONS} \
 && cd /opt/venv/lib/python3*/site-packages && rm -rf torch/include torch/test \
 && python -c 'import timm' && rm -rf /tmp/*


# This holds furiosa-kernels, which is proprietary: push it to a private registry only.
FROM build-dependencies AS rngd-dependencies
COPY locks/rngd.txt hack/image/install-rngd-tools /opt/locks/
ARG PIP_INDEX_URL
ARG UV_OPTIONS=--no-cache
# With `false` the image holds nothing of Furiosa's, and can only simulate.
ARG RNGD_TOOLS=true
RUN sh /opt/locks/install-rngd-tools "${RNGD_TOOLS}" ${UV_OPTIONS}


# This holds furiosa-quantizer-impl, which is proprietary: push it to a private registry only.
FROM ${WARBOY_BASE} AS warboy-dependencies
ARG PIP_INDEX_URL
ARG UV_OPTIONS=--no-cache
ENV PATH=/opt/venv/bin:/app/bin:$PATH PYTHONPATH=/app PYTHONUNBUFFERED=1 HOME=/tmp USER=quantfleet
COPY locks/uv.txt locks/warboy.txt hack/image/install-lock /opt/locks/
RUN sh /opt/locks/install-lock warboy ${UV_OPTIONS}
# The compiler and the device's libraries, which `make images` names. Without them the image can only simulate.
ARG FURIOSA_PACKAGES=
ARG FURIOSA_APT_SOURCE=
ARG FURIOSA_APT_SIGNER=
COPY hack/image/install-furiosa-packages /opt/locks/
RUN --mount=type=secret,id=furiosa.conf,target=/run/secrets/furiosa.conf \
    sh /opt/locks/install-furiosa-packages ${FURIOSA_PACKAGES}


FROM operator-dependencies AS operator
USER 65532:65532
CMD ["python", "-m", "quantfleet_operator"]
COPY --from=package /app /app


FROM store-dependencies AS store
USER 65532:65532
CMD ["python", "-m", "quantfleet_operator.store"]
COPY --from=package /app /app


FROM serve-dependencies AS serve
COPY --from=cosign /ko-app/cosign /usr/local/bin/
USER 65532:65532
CMD ["python", "-m", "quantfleet_runtime.serving"]
COPY --from=package /app /app


FROM build-dependencies AS build
COPY --from=cosign /ko-app/cosign /usr/local/bin/
USER 65532:65532
CMD ["python", "-m", "quantfleet_runtime.job"]
COPY --from=package /app /app


FROM rngd-dependencies AS rngd
USER 65532:65532
CMD ["python", "-m", "quantfleet_runtime.job"]
COPY --from=package /app /app


FROM warboy-dependencies AS warboy
COPY --from=cosign /ko-app/cosign /usr/local/bin/
CMD ["python", "-m", "quantfleet_runtime.job"]
COPY --from=package /app /app
RUN python -m compileall -q --invalidation-mode unchecked-hash /app/quantfleet_api /app/quantfleet_runtime
USER 65532:65532
