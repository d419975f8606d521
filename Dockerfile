# Any Debian base whose python3 is 3.11 or later. Nothing here names an architecture.
ARG BASE_IMAGE=debian:bookworm-slim

# The result without our own code, so that a change to that rebuilds one small layer.
FROM ${BASE_IMAGE} AS runtime
LABEL org.opencontainers.image.title=cni-agent org.opencontainers.image.licenses=Apache-2.0
ENV PATH=/opt/cni-agent/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    PYTHONUNBUFFERED=1
CMD ["install-cni"]
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends python3 iptables ipset \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && python3 -m venv --without-pip /opt/cni-agent

# pip is here for this step only. The optional secrets `pip_ca` and `pip_conf` reach a private package index
# and stay out of the image. Bytecode is never compared with its source, as a read-only root could not renew it.
COPY requirements.lock /opt/cni-agent/
RUN --mount=type=secret,id=pip_ca --mount=type=secret,id=pip_conf,target=/etc/pip.conf \
    export DEBIAN_FRONTEND=noninteractive \
    && apt-get update \
    && apt-get install --yes --no-install-recommends python3-pip-whl \
    && if [ -s /run/secrets/pip_ca ]; then export PIP_CERT=/run/secrets/pip_ca; fi \
    && python3 "$(echo /usr/share/python-wheels/pip-*.whl)/pip" install --no-cache-dir --no-compile \
        --only-binary :all: --require-hashes --requirement /opt/cni-agent/requirements.lock \
    && apt-get purge --yes --autoremove python3-pip-whl \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/* \
    && python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/cni-agent/lib


FROM runtime AS build
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends gcc musl-tools python3-pip-whl \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*
WORKDIR /src

# The build back end: those entries of the lock file that are hatchling, or are there "via" hatchling.
COPY requirements-dev.lock ./
RUN --mount=type=secret,id=pip_ca --mount=type=secret,id=pip_conf,target=/etc/pip.conf \
    awk '/^[a-z]/ { entry = "" } /^[^#]*(==|--hash)/ { entry = entry $0 "\n" } /^hatchling==/ { wanted = 1 } \
        /#/ && (wanted || $NF == "hatchling") { printf "%s", entry; wanted = 0 }' requirements-dev.lock >backend.lock \
    && if [ -s /run/secrets/pip_ca ]; then export PIP_CERT=/run/secrets/pip_ca; fi \
    && wheel=$(echo /usr/share/python-wheels/pip-*.whl) \
    && python3 "$wheel/pip" install --no-cache-dir --no-index "$wheel" \
    && pip install --no-cache-dir --require-hashes --requirement backend.lock

# Building the wheel compiles the plugin.
COPY . ./
RUN hatchling build --target wheel \
    && pip install --no-compile --no-index --no-deps --no-warn-script-location --root /staged dist/*.whl \
    && python3 -m compileall -q -s /staged -p / --invalidation-mode unchecked-hash /staged/opt/cni-agent/lib


FROM runtime
COPY --from=build /staged/opt/cni-agent /opt/cni-agent
