# Each alert fires for its fault, and not for the healthy case beside it.
rule_files: [alerts.yml]

tests:
  - name: no gateway is ready, and then one is
    interval: 1m
    input_series:
      - {series: 'radixmesh_ready{service="gateway", instance="a"}', values: 0x10}
      - {series: 'radixmesh_ready{service="gateway", instance="b"}', values: 0x4 1x5}
    alert_rule_test:
      - {alertname: RadixmeshDown, eval_time: 1m}
      - alertname: RadixmeshDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: &down {summary: No gateway can serve.}
      - {alertname: RadixmeshDown, eval_time: 6m}

  - name: the gateways have vanished
    interval: 1m
    input_series:
      - {series: 'radixmesh_ready{service="gateway"}', values: 1 1 stale}
    alert_rule_test:
      - alertname: RadixmeshDown
        eval_time: 5m
        exp_alerts:
          - {exp_labels: {severity: critical, service: gateway}, exp_annotations: *down}

  - name: a stalled replica, beside one that works and one that rests
    interval: 1m
    input_series:
      - {series: 'radixmesh_sequences{replica="stalled", state="running"}', values: 3x10}
      - {series: 'radixmesh_steps_total{replica="stalled"}', values: 50x10}
      - {series: 'radixmesh_sequences{replica="works", state="running"}', values: 3x10}
      - {series: 'radixmesh_steps_total{replica="works"}', values: 0+9x10}
      - {series: 'radixmesh_sequences{replica="rests", state="running"}', values: 0x10}
      - {series: 'radixmesh_steps_total{replica="rests"}', values: 50x10}
    alert_rule_test:
      - alertname: RadixmeshStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, replica: stalled}
            exp_annotations: {summary: Replica stalled has work and runs no steps.}

  - name: server errors and overload count, and clients' mistakes do not
    interval: 1m
    input_series:
      - {series: 'sglang:num_requests_total{namespace="bad"}', values: 0+100x20}
      - {series: 'radixmesh_errors_total{namespace="bad", status="503"}', values: 0+2x20}
      - series: radixmesh_errors_total{namespace="bad", status="429", code="overloaded"}
        values: 0+6x20
      - {series: 'sglang:num_requests_total{namespace="good"}', values: 0+1000x20}
      - {series: 'radixmesh_errors_total{namespace="good", status="500"}', values: 0+2x20}
      - {series: 'radixmesh_errors_total{namespace="good", status="400"}', values: 0+900x20}
      - series: radixmesh_errors_total{namespace="good", status="429", code="rate_limit_exceeded"}
        values: 0+900x20
    alert_rule_test:
      - alertname: RadixmeshFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: bad}
            exp_annotations: {summary: There is more than one server error for 100 answers.}
      - alertname: RadixmeshOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: There are more than five refusals for overload for 100 answers.

  - name: slow first tokens, and a long queue over two gateways
    interval: 1m
    input_series:
      - {series: 'sglang:time_to_first_token_seconds_bucket{model_name="slow", le="2.0"}', values: 0+90x20}
      - {series: 'sglang:time_to_first_token_seconds_bucket{model_name="slow", le="4.0"}', values: 0+100x20}
      - {series: 'sglang:time_to_first_token_seconds_bucket{model_name="slow", le="+Inf"}', values: 0+100x20}
      - {series: 'sglang:time_to_first_token_seconds_bucket{model_name="fast", le="2.0"}', values: 0+99x20}
      - {series: 'sglang:time_to_first_token_seconds_bucket{model_name="fast", le="+Inf"}', values: 0+100x20}
      - {series: 'sglang:num_queue_reqs{model_name="slow", instance="a"}', values: 5x20}
      - {series: 'sglang:num_queue_reqs{model_name="slow", instance="b"}', values: 5x20}
      - {series: 'sglang:num_running_reqs{model_name="slow", instance="a"}', values: 8x20}
      - {series: 'sglang:num_queue_reqs{model_name="fast"}', values: 0x20}
      - {series: 'sglang:num_running_reqs{model_name="fast"}', values: 0x20}
    alert_rule_test:
      - alertname: RadixmeshSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: slow}
            exp_annotations: {summary: One request in 20 for slow waits over 2 s for a token.}
      - alertname: RadixmeshLongQueue
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: slow}
            exp_annotations: {summary: More sequences wait for slow than run.}

  - name: what is out of reach
    interval: 1m
    input_series:
      - {series: 'up{job="radixmesh", instance="a"}', values: 0x20}
      - {series: 'up{job="other", instance="b"}', values: 0x20}
      - {series: 'radixmesh_ready{service="worker", instance="stuck"}', values: 0x20}
      - {series: 'radixmesh_ready{service="worker", instance="loads"}', values: 0x10 1x9}
      - {series: 'radixmesh_replicas{namespace="bad", state="down"}', values: 1x20}
      - {series: 'radixmesh_replicas{namespace="good", state="drained"}', values: 1x20}
      - {series: radixmesh_store_up, values: 1 0 1 1 0x16}
    alert_rule_test:
      - alertname: RadixmeshUnreachable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: radixmesh, instance: a}
            exp_annotations: {summary: Prometheus cannot scrape a.}
      - alertname: RadixmeshNotReady
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, service: worker, instance: stuck}
            exp_annotations: {summary: The worker at stuck does not become ready.}
      - alertname: RadixmeshReplicaUnusable
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: bad}
            exp_annotations:
              summary: A gateway knows a replica that is down, or has another model.
      - {alertname: RadixmeshStoreDown, eval_time: 2m}
      - alertname: RadixmeshStoreDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: A gateway cannot reach Redis.}

  - name: one restart is no flapping
    interval: 1m
    input_series:
      - {series: 'radixmesh_link_losses_total{service="scheduler", peer="worker", instance="a"}', values: 0+1x15}
      - {series: 'radixmesh_link_losses_total{service="scheduler", peer="worker", instance="b"}', values: 0x7 1x7}
    alert_rule_test:
      - alertname: RadixmeshFlapping
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, service: scheduler, peer: worker, instance: a}
            exp_annotations: {summary: The scheduler at a keeps losing a worker.}

  - name: lack of pages and of processor time
    interval: 1m
    input_series:
      - {series: 'radixmesh_preemptions_total{replica="a"}', values: 0+60x25}
      - {series: 'radixmesh_preemptions_total{replica="b"}', values: 0+6x25}
      - {series: 'radixmesh_device_idle_seconds_total{replica="a"}', values: 0+20x25}
      - {series: 'radixmesh_device_idle_seconds_total{replica="b"}', values: 0+2x25}
      - {series: 'process_cpu_seconds_total{service="gateway", instance="a"}', values: 0+58x25}
      - {series: 'radixmesh_ready{service="gateway", instance="a"}', values: 1x25}
      - {series: 'process_cpu_seconds_total{service="worker", instance="b"}', values: 0+60x25}
      - {series: 'radixmesh_ready{service="worker", instance="b"}', values: 1x25}
      - {series: 'process_cpu_seconds_total{service="gateway", instance="not ours"}', values: 0+60x25}
    alert_rule_test:
      - alertname: RadixmeshPreempting
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, replica: a}
            exp_annotations: {summary: Replica a keeps computing sequences again.}
      - alertname: RadixmeshDeviceStarved
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, replica: a}
            exp_annotations:
              summary: The device of replica a waits for the mesh a fifth of the time.
      - alertname: RadixmeshCoreFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, service: gateway, instance: a}
            exp_annotations: {summary: The gateway at a fills its one core.}
