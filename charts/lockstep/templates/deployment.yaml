{{- $name := include "lockstep.name" . }}
{{- if not (and .Values.results .Values.faultyNodes) }}
{{- fail "this chart has new values, which --reuse-values leaves out: use --reset-then-reuse-values" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "lockstep.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "lockstep.labels" . | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      serviceAccountName: {{ $name }}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- with .Values.operator.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.operator.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{- include "lockstep.labels" . | nindent 14 }}
      containers:
        - name: operator
          image: {{ .Values.operator.image | quote }}
          args:
            - {{ printf "--trainer-image=%s" .Values.trainer.image | quote }}
            - {{ printf "--agent-image=%s" .Values.operator.image | quote }}
            - {{ printf "--gpu-resource=%s" .Values.trainer.gpuResource | quote }}
            - {{ ternary "--network-policy" "--no-network-policy" .Values.trainer.networkPolicy }}
            - {{ printf "--image-pull-secrets=%s" (join "," .Values.imagePullSecrets) | quote }}
            - {{ printf "--namespaces=%s" (join "," (uniq .Values.namespaces)) | quote }}
            - {{ printf "--worker-defaults=%s" (include "lockstep.workerDefaults" .) | quote }}
            - {{ printf "--default-requests=%s" (toJson (.Values.trainer.defaultRequests | default dict)) | quote }}
            - {{ printf "--metrics-from=%s" (toJson (.Values.monitoring.scrapers | default list)) | quote }}
            {{- with pick .Values.results.storage "url" "claimName" }}
            - {{ printf "--default-storage=%s" (toJson (set (pick $.Values.results.storage "secretName") "storage" .)) | quote }}
            {{- end }}
            - {{ printf "--results-size=%s" .Values.results.size | quote }}
            - {{ printf "--results-storage-class=%s" .Values.results.storageClassName | quote }}
            - {{ printf "--results-defaults=%s" (include "lockstep.resultsDefaults" .) | quote }}
            - {{ printf "--faulty-nodes=%s" (toJson .Values.faultyNodes) | quote }}
            - --lease-namespace={{ .Release.Namespace }}
            - --lease-name={{ $name }}
          env:
            - name: POD_ID
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: metrics, containerPort: 9090}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 3
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
