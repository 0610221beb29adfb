{{- if .Values.monitoring.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "quantfleet.fullname" . }}-servers
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (dict) (.Values.monitoring.labels | default dict) (include "quantfleet.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  namespaceSelector:
    {{- with .Values.watchNamespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/managed-by: quantfleet
      app.kubernetes.io/component: server
  podMetricsEndpoints:
    - port: http
      path: /metrics
    # The same port, on pods that take requests only over TLS.
    - port: metrics
      path: /metrics
{{- end }}
{{- if .Values.monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "quantfleet.fullname" . }}-dashboards
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (dict) (.Values.monitoring.labels | default dict) (dict "grafana_dashboard" "1") (include "quantfleet.labels" . | fromYaml) | toYaml | nindent 4 }}
data:
  {{- (.Files.Glob "dashboards/*.json").AsConfig | nindent 2 }}
{{- end }}
