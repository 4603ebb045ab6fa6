{{- if include "lockstep.monitored" . }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{- include "lockstep.monitorMetadata" (list . "podMonitorSelector") }}
spec:
  namespaceSelector:
    {{- with .Values.namespaces }}
    matchNames: {{ toJson (uniq .) }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      - {key: lockstep.dev/job, operator: Exists}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
      honorLabels: true
      relabelings:
        # A script that has not reported serves nothing, and would count as down.
        - action: keep
          sourceLabels: [__meta_kubernetes_pod_annotation_prometheus_io_scrape]
          regex: "true"
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "lockstep.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "lockstep.labels" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090, targetPort: metrics}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{- include "lockstep.monitorMetadata" (list . "serviceMonitorSelector") }}
spec:
  selector:
    matchLabels: {{- include "lockstep.labels" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.monitoring.interval }}
      # Or each job would get the operator's namespace.
      honorLabels: true
{{- end }}
