{{- $part := dict "root" . "part" "gateway" }}
{{- $args := list "--host=0.0.0.0" }}
{{- if .Values.gateway.tlsSecret }}
{{- $args = concat $args (list "--ssl-certfile=/tls/tls.crt" "--ssl-keyfile=/tls/tls.key") }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "radixmesh.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.count }}
  {{- /* It is not ready until a replica is. */}}
  progressDeadlineSeconds: {{ int .Values.replica.startSeconds }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  {{- include "radixmesh.pod" $part | nindent 2 }}
      {{- include "radixmesh.spread" $part | nindent 6 }}
      terminationGracePeriodSeconds: {{ get .Values.flags "shutdown-timeout" | toString | default "30" | float64 | ceil | add 15 }}
      containers:
        {{- include "radixmesh.container" (dict "root" . "service" "gateway" "port" 30006 "args" $args "resources" .Values.gateway.resources) | nindent 8 }}
          lifecycle:
            {{- /* It takes new requests until the Service has stopped sending them. */}}
            preStop: {exec: {command: [sleep, "5"]}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "radixmesh.metadata" $part | nindent 2 }}
  annotations: {{ toJson .Values.gateway.serviceAnnotations }}
spec:
  type: {{ .Values.gateway.serviceType }}
  selector:
    {{- include "radixmesh.labels" $part | nindent 4 }}
  ports:
    {{- $tls := not (empty .Values.gateway.tlsSecret) }}
    - {name: http, port: 30000, targetPort: http, appProtocol: {{ $tls | ternary "https" "http" }}}
    - {name: grpc, port: 30001, targetPort: grpc, appProtocol: {{ $tls | ternary "https" "kubernetes.io/h2c" }}}
