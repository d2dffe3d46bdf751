# One image for each role: docker build -f docker/Dockerfile --target server .
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY tools/install.sh tools/
COPY src src
# The default model under shares needs neither extra: --build-arg EXTRAS= leaves both out.
ARG EXTRAS=ckks,torch
RUN python -m venv /opt/veilrec \
    && PIP_NO_CACHE_DIR=1 sh tools/install.sh /opt/veilrec/bin/pip "$EXTRAS"

FROM python:3.11-slim-bookworm AS party
COPY --from=build /opt/veilrec /opt/veilrec
ENV PATH=/opt/veilrec/bin:$PATH HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba
# The party's own folder is mounted here. No image holds a key.
WORKDIR /party
USER 10001:10001
HEALTHCHECK --interval=30s --timeout=20s --start-period=60s CMD ["veilrec", "deploy", "health", "."]
ENTRYPOINT ["veilrec", "deploy"]

FROM party AS server
EXPOSE 8700
HEALTHCHECK --interval=30s --timeout=20s --start-period=60s CMD ["veilrec", "deploy", "health", ".", "--listen", "127.0.0.1:8700"]
CMD ["server", ".", "--out", "runs", "--every", "30", "--listen", "0.0.0.0:8700"]

FROM party AS helper
EXPOSE 8701
CMD ["helper", ".", "--listen", "0.0.0.0:8701"]

FROM party AS key-holder
EXPOSE 8701
CMD ["key-holder", ".", "--listen", "0.0.0.0:8701"]

FROM party AS client
CMD ["client", "."]
