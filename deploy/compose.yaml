# Runs a container for each role, on the CPU. docs/deployment.md has the commands.
name: daybreak

x-image: &image
  image: daybreak:0.2.0-cpu
  restart: unless-stopped

x-service: &service
  <<: *image
  pull_policy: never
  depends_on:
    redis: {condition: service_healthy}
  environment: &environment
    DAYBREAK_MODEL: ${DAYBREAK_MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
    DAYBREAK_MESH_TOKEN: ${DAYBREAK_MESH_TOKEN:?make one with openssl rand -hex 32}
    DAYBREAK_REDIS: redis://:${REDIS_PASSWORD:?make one with openssl rand -hex 32}@redis:6379
    DAYBREAK_LISTEN: 0.0.0.0:7000
    DAYBREAK_METRICS_PORT: 9500
    # The names by which a Prometheus on this network may scrape that port.
    DAYBREAK_ALLOWED_HOSTS: gateway,vision,prefill,decode
    DAYBREAK_REVISION:
    HF_TOKEN:
    HF_ENDPOINT:
    HF_HUB_OFFLINE:
    AWS_ENDPOINT_URL:
    AWS_DEFAULT_REGION:
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
  # With a shared cache, the model is downloaded once and the packed weights are in memory once.
  volumes: [cache:/cache]
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9500/ready')"]
    interval: 5s
    start_period: 30m
  # This covers the drain, and the 10 s in which a service then exits.
  stop_grace_period: 35s

services:
  redis:
    <<: *image
    build: {context: .., dockerfile: deploy/docker/Dockerfile.cpu}
    pull_policy: build
    entrypoint: [redis-server]
    command: [--bind, 0.0.0.0, --requirepass, "${REDIS_PASSWORD}", --save, ""]
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q NOAUTH]
      interval: 2s
  gateway:
    <<: *service
    command: [serve, --role=gateway, --host=0.0.0.0]
    environment:
      <<: *environment
      DAYBREAK_API_KEY: ${DAYBREAK_API_KEY:?choose a key for clients}
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]
  vision:
    <<: *service
    command: [serve, --role=vision]
  prefill:
    <<: *service
    command: [serve, --role=prefill]
  decode:
    <<: *service
    command: [serve, --role=decode]

volumes:
  cache:
