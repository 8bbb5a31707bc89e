# PostgreSQL, three gateways and nginx. docs/guides/cluster.md says how to use it, and how far it was checked.
name: gateway

x-gateway: &gateway
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  stop_grace_period: 60s  # timeouts.shutdown (30 s), and 30 s to cancel predictions and flush the log
  env_file:  # secrets for the file's ${NAME} values, one NAME=value on each line
    - {path: ../etc/env, required: false, format: raw}
  environment:
    DATABASE_URL: postgresql://gateway@postgres/gateway
    PGPASSWORD: ${POSTGRES_PASSWORD:?}  # apart from the URL, so that it may hold any character
  volumes:
    - ../etc:/etc/gateway:ro
  depends_on:
    postgres: {condition: service_healthy}

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: gateway
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, gateway]
      interval: 2s
      retries: 30

  # nginx looks their names up once, so they keep their addresses when they are replaced.
  gateway-1:
    <<: *gateway
    hostname: gateway-1
    networks: {default: {ipv4_address: 172.30.0.11}}
  gateway-2:
    <<: *gateway
    hostname: gateway-2
    networks: {default: {ipv4_address: 172.30.0.12}}
  gateway-3:
    <<: *gateway
    hostname: gateway-3
    networks: {default: {ipv4_address: 172.30.0.13}}

  nginx:
    image: nginx:stable
    restart: unless-stopped
    ports: ["127.0.0.1:4000:4000"]
    networks: {default: {ipv4_address: 172.30.0.10}}
    volumes:
      - ./nginx-cluster.conf:/etc/nginx/conf.d/default.conf:ro
    depends_on: [gateway-1, gateway-2, gateway-3]

networks:
  default:
    ipam:
      config: [{subnet: 172.30.0.0/24, ip_range: 172.30.0.128/25}]

volumes:
  postgres:
