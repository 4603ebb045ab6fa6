# Two targets: `operator`, which has no torch, and `trainer`.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS base
# OpenShift runs an image as a user of its own choice, in group 0.
RUN python3 -m venv /opt/lockstep && useradd --uid 65532 --create-home lockstep && \
    chgrp -R 0 /home/lockstep && chmod -R g=u /home/lockstep
ENV PATH=/opt/lockstep/bin:$PATH PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# The dependency lists by themselves, so that no other edit invalidates their layers.
FROM base AS requirements
COPY pyproject.toml constraints.txt /src/
WORKDIR /src
RUN python -c "import tomllib, pathlib; \
project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
[pathlib.Path(name + '.txt').write_text('\n'.join(project['dependencies'] + extra)) \
 for name, extra in project['optional-dependencies'].items()]"

FROM base AS package
# For a private package index: its CA bundle, or a folder of wheels.
ARG PIP_CERT
ARG PIP_FIND_LINKS
COPY constraints.txt /src/
RUN pip install -c /src/constraints.txt hatchling
COPY pyproject.toml README.md LICENSE /src/
COPY api /src/api
COPY operator /src/operator
COPY trainer /src/trainer
COPY cli /src/cli
RUN pip install --no-deps --no-build-isolation --ignore-installed --prefix /package /src

# What an InPlace job's pods copy. It runs in any image, with its own interpreter and libraries.
FROM base AS agent
ARG PIP_CERT
ARG PIP_FIND_LINKS
COPY --from=requirements /src/agent.txt /src/constraints.txt /requirements/
RUN pip install --target /opt/agent/packages -c /requirements/constraints.txt -r /requirements/agent.txt
COPY --from=requirements /src/cloud.txt /requirements/
RUN PYTHONPATH=/opt/agent/packages pip install --no-compile --no-warn-script-location --prefix /cloud \
        -c /requirements/constraints.txt -r /requirements/cloud.txt && \
    mkdir /opt/agent-cloud && mv /cloud/lib/*/site-packages /opt/agent-cloud/packages
COPY scripts/bundle_python.py /src/
RUN python /src/bundle_python.py /opt/agent /opt/agent-cloud
COPY --from=package /package /package
RUN cp -R /package/lib/*/site-packages/lockstep /package/lib/*/site-packages/lockstep_api /opt/agent/packages

FROM base AS operator
ARG PIP_CERT
ARG PIP_FIND_LINKS
COPY --from=requirements /src/operator.txt /src/constraints.txt /requirements/
RUN pip install -c /requirements/constraints.txt -r /requirements/operator.txt
COPY --from=agent /opt/agent /opt/agent
COPY --from=agent /opt/agent-cloud /opt/agent-cloud
COPY --from=package /package /opt/lockstep
USER 65532:65532
ENTRYPOINT ["python", "-m", "lockstep_operator.kube"]

FROM base AS trainer
ARG PIP_CERT
ARG PIP_FIND_LINKS
# PyTorch's index for the CPU, a ROCm or a CUDA version. Empty: the default build, which is CUDA.
ARG TORCH_INDEX_URL
# Triton and torch.compile build code at run time, and pip needs git for git+ requirements.
# Without the RDMA libraries NCCL falls back to TCP. procps is for `lockstep exec`.
RUN headers=$(python -c "import sysconfig; print(sysconfig.get_path('include'))") && \
    apt-get update -qq && \
    apt-get install -y -qq --no-install-recommends g++ git procps libibverbs1 ibverbs-providers librdmacm1 \
        $(test -f "$headers/Python.h" || echo python3-dev) && \
    rm -rf /var/lib/apt/lists/*
COPY --from=requirements /src/trainer.txt /src/cloud.txt /src/constraints.txt /requirements/
RUN if [ -n "$TORCH_INDEX_URL" ]; then \
        pip install --index-url "$TORCH_INDEX_URL" "$(grep '^torch==' /requirements/constraints.txt)"; \
    fi && pip install -c /requirements/constraints.txt -r /requirements/trainer.txt -r /requirements/cloud.txt
COPY --from=package /package /opt/lockstep
# GKE mounts the driver at /usr/local/nvidia. Under another user id, the home folder is read-only.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin NVIDIA_DRIVER_CAPABILITIES=compute,utility TRITON_HOME=/tmp \
    HOME=/home/lockstep
USER 65532:65532
WORKDIR /home/lockstep
CMD ["lockstep", "--help"]
