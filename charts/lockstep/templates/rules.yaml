{{- $alerts := .Values.monitoring.alerts }}
{{- if and (include "lockstep.monitored" .) $alerts.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{- include "lockstep.monitorMetadata" (list . "ruleSelector") }}
{{- $rules := list }}
{{- range (first (.Files.Get "files/alerts.yaml" | fromYaml).groups).rules }}
{{- if not (has .alert $alerts.disabled) }}
{{- $_ := set .annotations "runbook_url" (printf "%s#%s" $alerts.runbookURL (lower .alert)) }}
{{- $rules = append $rules . }}
{{- end }}
{{- end }}
spec:
  groups:
    - name: lockstep
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
