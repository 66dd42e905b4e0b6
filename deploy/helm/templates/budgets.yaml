{{- range list "gateway" "tokenizer" "replica" }}
{{- $part := dict "root" $ "part" . }}
{{- with (get $.Values .).disruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "radixmesh.metadata" $part | nindent 2 }}
spec:
  {{- /* Helm merges a minAvailable with the default, and Kubernetes refuses the two together. */}}
  {{- hasKey . "minAvailable" | ternary (omit . "maxUnavailable") . | toYaml | nindent 2 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "radixmesh.labels" $part | nindent 6 }}
{{- end }}
{{- end }}
