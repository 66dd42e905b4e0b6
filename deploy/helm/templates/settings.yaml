{{- range $flag, $_ := .Values.flags }}
{{- if regexMatch "^-*(host|port|grpc.port|model(.path)?|device|redis.url|replica|tp.size|tensor.parallel.size|nnodes|.*.address)$" $flag }}
{{- fail (printf "flags.%s is set by the chart" $flag) }}
{{- end }}
{{- if regexMatch "(?i)(api.key|secret|password)$" $flag }}
{{- fail (printf "flags.%s would be in a ConfigMap: use existingSecret or env" $flag) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "radixmesh.metadata" (dict "root" .) | nindent 2 }}
data:
  flags.yaml: {{ toYaml .Values.flags | quote }}
{{- if not .Values.existingSecret }}
{{- if .Values.redis.url }}
{{- fail "redis.url needs an existingSecret that holds its redis-password" }}
{{- end }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "radixmesh.name" .)).data | default dict }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "radixmesh.metadata" (dict "root" .) | nindent 2 }}
data:
  {{- range list "api-key" "admin-api-key" "link-secret" "redis-password" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
{{- end }}
