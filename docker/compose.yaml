# A head and two workers on one machine. See docs/jobs.md.
#   export RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml up --build --wait
name: raymoe

x-node: &node
  build:
    context: ..
    dockerfile: docker/cpu.Dockerfile
    args:
      TORCH_INDEX: ${TORCH_INDEX:-}
  init: true
  stop_grace_period: 330s
  shm_size: 1gb
  environment:
    RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: "300" # how long a node that is stopped waits for its run to save
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to a secret, such as the output of openssl rand -hex 32}
  volumes:
    - home:/home/raymoe # where relative paths start, and so where runs go
    - type: bind
      source: ${RAYMOE_DATA:-../examples}
      target: /data
      read_only: true

services:
  head:
    <<: *node
    command: >-
      ray start --block --head --port=6379 --dashboard-host=0.0.0.0 --num-cpus=0 --object-store-memory=500000000
    ports:
      - 127.0.0.1:8265:8265
    healthcheck:
      test: [CMD, wget, --quiet, --output-document=/dev/null, "http://127.0.0.1:8265/api/gcs_healthz"]
      interval: 5s
      start_period: 60s

  worker:
    <<: *node
    command: ray start --block --address=head:6379 --num-cpus=${RAYMOE_WORKER_CPUS:-2} --object-store-memory=500000000
    deploy:
      replicas: 2
    restart: on-failure
    depends_on:
      head:
        condition: service_healthy

volumes:
  home:
