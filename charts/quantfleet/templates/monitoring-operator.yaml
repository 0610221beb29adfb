{{- $name := include "quantfleet.fullname" . }}
{{- $labels := merge (dict) (.Values.monitoring.labels | default dict) (include "quantfleet.labels" . | fromYaml) }}
{{- if .Values.monitoring.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "quantfleet.operatorSelector" . | nindent 6 }}
  podMetricsEndpoints:
    # `namespace` must stay the model's, and not become the operator's.
    - {port: metrics, honorLabels: true}
{{- end }}
{{- if .Values.monitoring.rules.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
