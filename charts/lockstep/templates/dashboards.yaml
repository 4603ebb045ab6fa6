{{- $dashboards := .Values.monitoring.dashboards }}
{{- if $dashboards.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "lockstep.name" . }}-dashboards
  namespace: {{ $dashboards.namespace | default .Release.Namespace | quote }}
  labels: {{- merge (include "lockstep.labels" . | fromYaml) $dashboards.labels | toYaml | nindent 4 }}
  {{- with $dashboards.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  lockstep-{{ base $path }}: {{ $.Files.Get $path | quote }}
  {{- end }}
{{- end }}
