{{- $scaling := .Values.autoscaling }}
{{- if $scaling.enabled }}
{{- if not .Values.monitoring.enabled }}
{{- fail "autoscaling needs monitoring.enabled, whose labels its queries select" }}
{{- end }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "radixmesh.metadata" (dict "root" . "part" "replica") | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "radixmesh.name" . }}-replica
  minReplicaCount: {{ $scaling.min }}
  maxReplicaCount: {{ $scaling.max }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        {{- /* A replica takes minutes to start, and the queue stays long until it has. */}}
        scaleUp:
          stabilizationWindowSeconds: 30
          policies: [{type: Pods, value: 1, periodSeconds: 60}]
        scaleDown:
          stabilizationWindowSeconds: {{ $scaling.scaleDownSeconds }}
          policies: [{type: Pods, value: 1, periodSeconds: 120}]
  triggers:
    {{- range $series, $target := dict "num_queue_reqs" $scaling.queuedPerReplica "num_running_reqs" $scaling.runningPerReplica }}
    - type: prometheus
      metadata:
        serverAddress: {{ $scaling.prometheusUrl | quote }}
        query: sum(sglang:{{ $series }}{namespace="{{ $.Release.Namespace }}",app_kubernetes_io_instance="{{ $.Release.Name }}"})
        threshold: {{ quote $target }}
    {{- end }}
{{- end }}
