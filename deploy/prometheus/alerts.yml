# docs/monitoring.md says what to do about each. `namespace` keeps several meshes apart, and may
# be absent. Check a change with `promtool test rules alerts_test.yml`.
groups:
  - name: radixmesh-service
    rules:
      - alert: RadixmeshDown
        expr: |
          max by (namespace) (radixmesh_ready{service="gateway"}) == 0
          or absent(radixmesh_ready{service="gateway"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway can serve.

      - alert: RadixmeshStalled
        expr: |
          sum by (namespace, replica) (radixmesh_sequences) > 0
          and sum by (namespace, replica) (increase(radixmesh_steps_total[2m])) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Replica {{ $labels.replica }} has work and runs no steps.

      - alert: RadixmeshFailing
        expr: |
          sum by (namespace) (rate(radixmesh_errors_total{status=~"5.."}[5m]))
          > 0.01 * sum by (namespace) (rate(sglang:num_requests_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: There is more than one server error for 100 answers.

      - alert: RadixmeshOverloaded
        expr: |
          sum by (namespace) (rate(radixmesh_errors_total{code="overloaded"}[5m]))
          > 0.05 * sum by (namespace) (rate(sglang:num_requests_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: There are more than five refusals for overload for 100 answers.

      - alert: RadixmeshSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (namespace, model_name, le) (
            rate(sglang:time_to_first_token_seconds_bucket[5m])
          )) > 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in 20 for {{ $labels.model_name }} waits over 2 s for a token.

      - alert: RadixmeshLongQueue
        expr: |
          sum by (namespace, model_name) (sglang:num_queue_reqs)
          > sum by (namespace, model_name) (sglang:num_running_reqs)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: More sequences wait for {{ $labels.model_name }} than run.

  - name: radixmesh-mesh
    rules:
      - alert: RadixmeshUnreachable
        expr: up{job=~"radixmesh.*"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}.

      - alert: RadixmeshNotReady
        expr: radixmesh_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.service }} at {{ $labels.instance }} does not become ready.

      - alert: RadixmeshReplicaUnusable
        expr: max by (namespace) (radixmesh_replicas{state=~"down|stale|other_model"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A gateway knows a replica that is down, or has another model.

      - alert: RadixmeshFlapping
        expr: increase(radixmesh_link_losses_total[15m]) > 3.5
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.service }} at {{ $labels.instance }} keeps losing a {{ $labels.peer }}.

      - alert: RadixmeshStoreDown
        expr: min by (namespace) (radixmesh_store_up) == 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A gateway cannot reach Redis.

      - alert: RadixmeshPreempting
        expr: sum by (namespace, replica) (rate(radixmesh_preemptions_total[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Replica {{ $labels.replica }} keeps computing sequences again.

      - alert: RadixmeshDeviceStarved
        expr: sum by (namespace, replica) (rate(radixmesh_device_idle_seconds_total[5m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The device of replica {{ $labels.replica }} waits for the mesh a fifth of the time.

      - alert: RadixmeshCoreFull
        expr: |
          rate(process_cpu_seconds_total{service=~"gateway|scheduler|detokenizer"}[5m]) > 0.9
          and on (job, instance, service, replica) radixmesh_ready
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.service }} at {{ $labels.instance }} fills its one core.
