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
  resources: [configmaps, persistentvolumeclaims]
  verbs: [get, create]
- apiGroups: [""]
  resources: [secrets]
  verbs: [create] # it never reads one
- apiGroups: [""]
  resources: [services]
  verbs: [get, create, delete]
- apiGroups: [""]
  resources: [events]
  verbs: [list, create] # list: why a volume does not mount
- apiGroups: [""]
  resources: [resourcequotas]
  verbs: [get]
- apiGroups: [""]
  resources: [limitranges]
  verbs: [list] # where there is one, it sets the default requests
{{- if .Values.trainer.networkPolicy }}
- apiGroups: [networking.k8s.io]
  resources: [networkpolicies]
  verbs: [get, create]
{{- end }}
- apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io, scheduling.run.ai, scheduling.k8s.io]
  resources: [podgroups]
  verbs: [get, create, patch, delete]
- apiGroups: [kueue.x-k8s.io]
  resources: [workloads]
  verbs: [get, delete] # delete: one whose pods are on a dead node
{{- if not .Values.namespaces }}
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch] # which of them are faulty
- apiGroups: [resource.k8s.io]
  resources: [resourceslices]
  verbs: [list, watch]
{{- end }}
{{- end }}

{{- define "lockstep.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ include "lockstep.name" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{- define "lockstep.workerDefaults" -}}
{{- $pod := dict }}
{{- with .Values.trainer.tolerations }}{{ $_ := set $pod "tolerations" . }}{{ end }}
{{- with .Values.trainer.nodeSelector }}{{ $_ := set $pod "nodeSelector" . }}{{ end }}
{{- if not (kindIs "invalid" .Values.trainer.fsGroup) }}
{{- $owner := dict "fsGroup" (int64 .Values.trainer.fsGroup) "fsGroupChangePolicy" "OnRootMismatch" }}
{{- $_ := set $pod "securityContext" $owner }}
{{- end }}
{{- toJson $pod }}
{{- end }}

{{/* A results pod runs the operator's image, wherever the operator may run. */}}
{{- define "lockstep.resultsDefaults" -}}
{{- $pod := dict }}
{{- with .Values.operator.tolerations }}{{ $_ := set $pod "tolerations" . }}{{ end }}
{{- with .Values.operator.nodeSelector }}{{ $_ := set $pod "nodeSelector" . }}{{ end }}
{{- toJson $pod }}
{{- end }}

{{/* "true" if the Prometheus Operator's objects are wanted. */}}
{{- define "lockstep.monitored" -}}
{{- $wanted := toString .Values.monitoring.prometheusOperator }}
{{- $possible := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PodMonitor" }}
{{- if or (eq $wanted "true") (and (eq $wanted "auto") $possible) }}true{{ end }}
{{- end }}

{{/* Takes the root and the name of one of a Prometheus's selectors. */}}
{{- define "lockstep.monitorMetadata" -}}
{{- $root := first . }}
{{- $selector := last . }}
{{- $labels := deepCopy $root.Values.monitoring.labels }}
{{- /* Whoever installs for some namespaces only may not be allowed to look. */}}
{{- if not (or $labels $root.Values.namespaces) }}
{{- range (lookup "monitoring.coreos.com/v1" "Prometheus" "" "").items }}
{{- $labels = merge $labels (dig "spec" $selector "matchLabels" dict .) }}
{{- end }}
{{- end }}
{{- $labels = $labels | default (dict "release" "kube-prometheus-stack") }}
metadata:
  name: {{ include "lockstep.name" $root }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{- merge $labels (include "lockstep.labels" $root | fromYaml) | toYaml | nindent 4 }}
{{- end }}
