# Any Debian base whose python3 is 3.11 or later. Nothing here names an architecture.
ARG BASE_IMAGE=debian:bookworm-slim

FROM ${BASE_IMAGE} AS system
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3 iptables ipset \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*


FROM system AS toolchain
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates gcc libc6-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /src

# The optional secrets `pip_ca` and `pip_conf` reach a private package index and stay out of the image.
# Bytecode is not checked against its source: the root file system is read-only, so it could not be renewed.
COPY requirements.lock ./
RUN --mount=type=secret,id=pip_ca --mount=type=secret,id=pip_conf,target=/etc/pip.conf \
    if [ -s /run/secrets/pip_ca ]; then export PIP_CERT=/run/secrets/pip_ca; fi \
    && python3 -m venv /opt/tools \
    && python3 -m venv --without-pip /opt/cni-agent \
    && /opt/tools/bin/pip --python /opt/cni-agent/bin/python install \
        --no-compile --only-binary :all: --require-hashes --requirement requirements.lock \
    && python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/cni-agent/lib

# The build back end: the entries of the lock file that are hatchling, or are there "via" hatchling.
COPY requirements-dev.lock ./
RUN --mount=type=secret,id=pip_ca --mount=type=secret,id=pip_conf,target=/etc/pip.conf \
    if [ -s /run/secrets/pip_ca ]; then export PIP_CERT=/run/secrets/pip_ca; fi \
    && awk '/^[a-z]/ { entry = "" } /^[^#]*(==|--hash)/ { entry = entry $0 "\n" } \
        /^hatchling==/ { wanted = 1 } /#/ && (wanted || $NF == "hatchling") { printf "%s", entry; wanted = 0 }' \
        requirements-dev.lock >backend.lock \
    && /opt/tools/bin/pip install --require-hashes --requirement backend.lock


# Building the wheel compiles the plugin.
FROM toolchain AS project
COPY . ./
RUN /opt/tools/bin/hatchling build --target wheel \
    && /opt/tools/bin/pip --python /opt/cni-agent/bin/python install \
        --no-compile --no-index --no-deps --no-warn-script-location --root /staged dist/*.whl \
    && python3 -m compileall -q -s /staged -p / --invalidation-mode unchecked-hash /staged/opt/cni-agent/lib


FROM system
LABEL org.opencontainers.image.title=cni-agent org.opencontainers.image.licenses=Apache-2.0
ENV PATH=/opt/cni-agent/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    PYTHONDONTWRITEBYTECODE=1 \
    PYTHONUNBUFFERED=1
CMD ["install-cni"]
COPY --from=toolchain /opt/cni-agent /opt/cni-agent
COPY --from=project /staged/opt/cni-agent /opt/cni-agent
