{{- $part := dict "root" . "part" "tokenizer" }}
{{- $args := list (print "--model-path=" .Values.model) "--tokenizer-address=0.0.0.0:30002" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "radixmesh.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.tokenizer.count }}
  {{- /* Gateways need a moment to find a new pod. */}}
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- include "radixmesh.pod" $part | nindent 2 }}
      {{- include "radixmesh.spread" $part | nindent 6 }}
      containers:
        {{- include "radixmesh.container" (dict "root" . "service" "tokenizer" "port" 30006 "args" $args "resources" .Values.tokenizer.resources) | nindent 8 }}
