# docker build -t loopstop .
# docker run -p 127.0.0.1:8787:8787 -v loopstop:/data loopstop
FROM python:3.11-slim-bookworm AS build

# Any other model than the default brings the sentence-transformers extra, and with it PyTorch:
# --build-arg EMBEDDER=sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
ARG EMBEDDER=""
ENV HF_HOME=/opt/models LOOPSTOP_EMBEDDER=$EMBEDDER

WORKDIR /build
COPY LICENSE README.md hatch_build.py pins.txt pyproject.toml ./
COPY src src
RUN python -m venv /opt/loopstop \
 && extras=aws,otel,postgres \
 && case "$EMBEDDER" in "" | off | Xenova/all-MiniLM-L6-v2) ;; *) extras=$extras,sentence-transformers ;; esac \
 && /opt/loopstop/bin/pip install --no-cache-dir --constraint pins.txt ".[$extras]"
RUN /opt/loopstop/bin/python -c "\
from loopstop.config import Options, load; \
from loopstop.embeddings.embedder import Embedder; \
embedder = Embedder(load(Options()).embedder); \
embedder.load(); \
raise SystemExit(embedder.problem or 0)" \
 && mkdir -p "$HF_HOME" && chmod -R a+rX "$HF_HOME"

FROM python:3.11-slim-bookworm

ARG EMBEDDER=""
ENV PATH=/opt/loopstop/bin:$PATH HF_HOME=/opt/models HF_HUB_OFFLINE=1 LOOPSTOP_EMBEDDER=$EMBEDDER XDG_DATA_HOME=/data

COPY --from=build /opt /opt
RUN useradd --uid 10001 --no-create-home --home-dir /data loopstop && install -d -o loopstop -m 700 /data
USER 10001
WORKDIR /data
VOLUME /data

EXPOSE 8787
HEALTHCHECK --interval=15s --timeout=5s --start-period=20s CMD ["python", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8787); c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["loopstop"]
CMD ["serve", "--host", "0.0.0.0"]
