{{- /* A template, since Helm never upgrades what is under crds/. */}}
{{- if .Values.installCRD }}
{{ .Files.Get "files/crd.yaml" }}
{{- end }}
