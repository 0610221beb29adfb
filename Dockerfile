# Targets: operator, store, serve, build and warboy. `make images` builds them all.
#
# Dependencies come first and depend on their lock alone. Our source is the small last layer.
# Every image runs as a numeric user, and writes only under /tmp.

ARG BASE=docker.io/library/python:3.11-slim-bookworm
# Warboy's SDK runs on nothing newer.
ARG WARBOY_BASE=docker.io/library/python:3.10-slim-bookworm


FROM ${BASE} AS installer
ARG PIP_INDEX_URL
COPY locks/uv.txt /tmp/
RUN python3 -m pip install --cert /etc/ssl/certs/ca-certificates.crt --no-cache-dir --target /uv -r /tmp/uv.txt


FROM installer AS package
ARG UV_OPTIONS=--no-cache
COPY . /source
RUN /uv/bin/uv pip install --system-certs ${UV_OPTIONS} --python python3 --no-deps --target /app /source \
 && sed -i '1c#!/opt/venv/bin/python' /app/bin/* \
 && python3 -m compileall -q --invalidation-mode unchecked-hash /app


FROM ${BASE} AS base
ENV PATH=/opt/venv/bin:/app/bin:$PATH PYTHONPATH=/app PYTHONUNBUFFERED=1 HOME=/tmp
# torch asks for the user's name.
RUN python3 -m venv --without-pip /opt/venv \
 && echo 'quantfleet:x:65532:65532::/tmp:/usr/sbin/nologin' >>/etc/passwd


FROM base AS operator-dependencies
ARG UV_OPTIONS=--no-cache
COPY locks/operator.txt /opt/locks/
RUN --mount=type=bind,from=installer,source=/uv,target=/uv \
    /uv/bin/uv pip install --system-certs ${UV_OPTIONS} --compile-bytecode -r /opt/locks/operator.txt


FROM operator-dependencies AS store-dependencies
RUN apt-get update \
 && apt-get install -y --no-install-recommends docker-registry \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/*


FROM base AS serve-dependencies
ARG UV_OPTIONS=--no-cache
COPY locks/serve.txt /opt/locks/
RUN --mount=type=bind,from=installer,source=/uv,target=/uv \
    /uv/bin/uv pip install --system-certs ${UV_OPTIONS} --compile-bytecode -r /opt/locks/serve.txt


FROM serve-dependencies AS build-dependencies
ARG UV_OPTIONS=--no-cache
# The CPU build of torch is gigabytes smaller, and exporting a model needs no GPU.
ARG TORCH_OPTIONS=--torch-backend=cpu
COPY locks/build.txt /opt/locks/
RUN --mount=type=bind,from=installer,source=/uv,target=/uv \
    /uv/bin/uv pip install --system-certs ${UV_OPTIONS} ${TORCH_OPTIONS} --compile-bytecode -r /opt/locks/build.txt \
 && rm -rf /opt/venv/lib/python3*/site-packages/torch/include /opt/venv/lib/python3*/site-packages/torch/test


# This holds furiosa-quantizer-impl, which is proprietary: push it to a private registry only.
FROM ${WARBOY_BASE} AS warboy-dependencies
ARG UV_OPTIONS=--no-cache
ENV PATH=/opt/venv/bin:/app/bin:$PATH PYTHONPATH=/app PYTHONUNBUFFERED=1 HOME=/tmp
COPY locks/warboy.txt /opt/locks/
RUN --mount=type=bind,from=installer,source=/uv,target=/uv \
    python3 -m venv --without-pip /opt/venv \
 && echo 'quantfleet:x:65532:65532::/tmp:/usr/sbin/nologin' >>/etc/passwd \
 && /uv/bin/uv pip install --system-certs ${UV_OPTIONS} --python /opt/venv --compile-bytecode -r /opt/locks/warboy.txt
# The compiler and the device library need Furiosa's apt key. Without them the image can only simulate.
# They are named in an argument because a secret alone would not invalidate the build cache.
ARG FURIOSA_PACKAGES=
COPY hack/install-furiosa-packages /opt/locks/
RUN --mount=type=secret,id=furiosa.conf,target=/etc/apt/auth.conf.d/furiosa.conf \
    sh /opt/locks/install-furiosa-packages ${FURIOSA_PACKAGES}


FROM operator-dependencies AS operator
COPY --from=package /app /app
USER 65532:65532
CMD ["python", "-m", "quantfleet_operator"]


FROM store-dependencies AS store
COPY --from=package /app /app
USER 65532:65532
CMD ["python", "-m", "quantfleet_operator.store"]


FROM serve-dependencies AS serve
COPY --from=package /app /app
USER 65532:65532
CMD ["python", "-m", "quantfleet_runtime.serving"]


FROM build-dependencies AS build
COPY --from=package /app /app
USER 65532:65532
CMD ["python", "-m", "quantfleet_runtime.job"]


FROM warboy-dependencies AS warboy
COPY --from=package /app /app
RUN python -m compileall -q --invalidation-mode unchecked-hash /app/quantfleet_api /app/quantfleet_runtime
USER 65532:65532
CMD ["python", "-m", "quantfleet_runtime.job"]
