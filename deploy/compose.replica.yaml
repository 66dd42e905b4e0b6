# One more replica for a running stack, as a project of its own:
#   REPLICA=1 docker compose -f compose.replica.yaml up -d
name: radixmesh-replica-${REPLICA:?give this replica a number, as in REPLICA=1}

services:
  detokenizer:
    extends: {file: compose.yaml, service: detokenizer}
    depends_on: !reset []
  scheduler:
    extends: {file: compose.yaml, service: scheduler}
    depends_on: !reset []
  worker:
    extends: {file: compose.yaml, service: worker}
    depends_on: !reset []

networks:
  default: {external: true, name: radixmesh_default}

volumes:
  cache: {external: true, name: radixmesh_cache}
  secrets: {external: true, name: radixmesh_secrets}
  models:
  sockets:
