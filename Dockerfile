FROM python:3.14-slim

# Triton builds its kernel launchers at run time, with a C compiler. PyPI's torch brings the CUDA libraries.
# Debian removes superseded package versions, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

COPY . /opt/source
# hadolint ignore=DL3013
RUN pip install --no-cache-dir uv \
    && UV_PROJECT_ENVIRONMENT=/opt/venv uv sync --project /opt/source --locked --no-cache --no-dev --no-editable --extra all

# Any user may write to these, so that `docker run --user` works too.
RUN useradd --uid 10001 --create-home lfads \
    && mkdir /data \
    && chmod 1777 /home/lfads /data
ENV PATH=/opt/venv/bin:$PATH HOME=/home/lfads USER=lfads
USER 10001
WORKDIR /data

ENTRYPOINT ["lfads-suite"]
CMD ["--help"]
