# docker build -t micl .
# docker run --gpus all --shm-size 1g -v "$PWD:/work" -v micl-cache:/cache --user "$(id -u)" micl demo
FROM pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime

COPY pyproject.toml README.md /opt/micl/
COPY conf /opt/micl/conf
COPY micl /opt/micl/micl
# The image's own torch and torchvision meet the requirements, so pip keeps them.
RUN pip install --no-cache-dir /opt/micl \
    && useradd --create-home --uid 1000 micl \
    && install --directory --mode 1777 /cache /work

# Clusters run an image under a user id of their own, which has no name and no home in it.
ENV USER=micl \
    XDG_CACHE_HOME=/cache \
    MPLCONFIGDIR=/cache/matplotlib \
    NUMBA_CACHE_DIR=/cache/numba
USER 1000
WORKDIR /work
ENTRYPOINT ["micl"]
CMD ["--help"]
