# For the Compose stack. A service's name resolves to all its containers, added replicas' too.
global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: radixmesh
    dns_sd_configs:
      - names: [gateway, tokenizer, scheduler, worker, detokenizer]
        type: A
        port: 30006
        refresh_interval: 5s
