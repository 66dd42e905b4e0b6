{{- $part := dict "root" . "part" "replica" }}
{{- $replica := .Values.replica }}
{{- $model := print "--model-path=" .Values.model }}
{{- $name := "--replica=$(POD_NAME)" }}
{{- $worker := "--worker-address=unix:/tmp/worker" }}
{{- $scheduler := "--scheduler-address=unix:/tmp/scheduler" }}
{{- $resources := deepCopy $replica.resources.worker }}
{{- if $replica.gpu }}
{{- $resources = merge $resources (dict "limits" (dict $replica.gpu $replica.gpuCount)) }}
{{- else if gt (int $replica.gpuCount) 1 }}
{{- fail "replica.gpuCount needs replica.gpu" }}
{{- end }}
{{- $device := empty $replica.gpu | ternary "--device=cpu" "--device=cuda" }}
{{- $ranks := print "--tp-size=" (int $replica.gpuCount) }}
{{- $target := empty $replica.gpu | ternary "worker" "worker-gpu" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "radixmesh.metadata" $part | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ $replica.count }}
  {{- end }}
  minReadySeconds: 5
  progressDeadlineSeconds: {{ int $replica.startSeconds }}
  strategy:
    rollingUpdate: {{ toJson $replica.rollingUpdate }}
  {{- include "radixmesh.pod" $part | nindent 2 }}
      {{- /* No preStop hook: SIGTERM itself moves the replica's requests to the others. */}}
      containers:
        {{- include "radixmesh.container" (dict "root" . "service" "worker" "target" $target "port" 30006 "args" (list $model $name $worker $device $ranks) "resources" $resources) | nindent 8 }}
        {{- include "radixmesh.container" (dict "root" . "service" "scheduler" "port" 30007 "args" (list $name $scheduler $worker) "resources" $replica.resources.scheduler) | nindent 8 }}
        {{- include "radixmesh.container" (dict "root" . "service" "detokenizer" "port" 30008 "args" (list $model $name $scheduler "--detokenizer-address=0.0.0.0:30003") "resources" $replica.resources.detokenizer) | nindent 8 }}
