{{- define "lockstep.name" -}}
{{ ternary .Release.Name (printf "%s-lockstep" .Release.Name) (contains "lockstep" .Release.Name) | trunc 54 | trimSuffix "-" }}-operator
{{- end }}

{{- define "lockstep.labels" -}}
app.kubernetes.io/name: lockstep
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* What the operator may do wherever jobs run. */}}
{{- define "lockstep.rules" -}}
- apiGroups: [lockstep.dev]
  resources: [trainingjobs]
  verbs: [get, list, watch, delete] # delete: ttlSecondsAfterFinished
- apiGroups: [lockstep.dev]
  resources: [trainingjobs/status, trainingjobs/finalizers] # finalizers: blockOwnerDeletion
  verbs: [update]
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [configmaps]
  verbs: [get, create]
- apiGroups: [""]
  resources: [services]
  verbs: [get, create, delete]
- apiGroups: [""]
  resources: [events]
  verbs: [list, create] # list: why a volume does not mount
- apiGroups: [""]
  resources: [resourcequotas]
  verbs: [get]
{{- if .Values.trainer.networkPolicy }}
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, create]
{{- end }}
- apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io, scheduling.run.ai]
  resources: [podgroups]
  verbs: [get, create, patch]
{{- end }}

{{- define "lockstep.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "lockstep.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
