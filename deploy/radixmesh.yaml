# Flags for the Compose stack, as in docs/cli.md. Each service takes those that it reads.
# After a change: docker compose restart

redis-url: redis://redis:6379
metrics-address: 0.0.0.0:30006
enable-trace: true
otlp-traces-endpoint: jaeger:4317

# context-length: 4096
# schedule-policy: lpm
# log-format: json
