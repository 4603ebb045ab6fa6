# A user's image for the cluster tests. The context is a conda environment.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}
RUN rm -r /usr/bin/python3* /usr/lib/python3*
COPY bin /opt/conda/bin
COPY lib /opt/conda/lib
ENV PATH=/opt/conda/bin:$PATH
# Or each pod would compile these modules again.
RUN python -c "import torch._dynamo"
