{{- /* They stay for as long as the CRD does, so that users can still list and delete their jobs. */}}
{{- if .Values.installCRD }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lockstep-view
  annotations: {helm.sh/resource-policy: keep}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [lockstep.dev]
    resources: [trainingjobs, trainingjobs/status, trainingjobs/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: lockstep-edit
  annotations: {helm.sh/resource-policy: keep}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [lockstep.dev]
    resources: [trainingjobs, trainingjobs/scale]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
{{- end }}
