{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "radixmesh.metadata" (dict "root" .) | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  jobLabel: app.kubernetes.io/name
  podTargetLabels: [app.kubernetes.io/instance]
  selector:
    matchLabels:
      {{- include "radixmesh.labels" (dict "root" .) | nindent 6 }}
  podMetricsEndpoints:
    {{- range list 30006 30007 30008 }}
    - {port: metrics-{{ . }}, interval: 15s, honorLabels: true}
    {{- end }}
{{- if .Values.monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "radixmesh.metadata" (dict "root" .) | nindent 2 }}
    {{- with .Values.monitoring.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  {{- .Values.monitoring.rules | nindent 2 }}
{{- end }}
{{- end }}
