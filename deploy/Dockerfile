# From the repository's root:
#   docker build -f deploy/Dockerfile -t gateway .
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml README.md ./
COPY gateway gateway
COPY migrations migrations
RUN python -m venv /opt/gateway && /opt/gateway/bin/pip install --no-cache-dir '.[postgres,sso]'

FROM python:3.11-slim
COPY --from=build /opt/gateway /opt/gateway
RUN useradd --uid 10001 gateway && install -d -o gateway /var/lib/gateway
ENV PATH=/opt/gateway/bin:$PATH
USER gateway
WORKDIR /var/lib/gateway
VOLUME /var/lib/gateway
EXPOSE 4000
HEALTHCHECK CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:4000/health')"]
ENTRYPOINT ["gateway"]
CMD ["serve", "--config", "/etc/gateway/config.yaml", "--listen", "0.0.0.0:4000"]
