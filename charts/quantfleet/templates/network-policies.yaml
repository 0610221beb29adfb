{{- if .Values.networkPolicy.enabled }}
{{- $name := include "quantfleet.fullname" . }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "quantfleet.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "quantfleet.operatorSelector" . | nindent 6 }}
  policyTypes: [Ingress]
  # The metrics name every tenant's models and scores.
  ingress:
    - ports:
        - {port: metrics, protocol: TCP}
      from:
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: In
                values: {{ append .Values.networkPolicy.metricsFrom .Release.Namespace | uniq | toJson }}
{{- range .Values.watchNamespaces }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}-jobs
  namespace: {{ . | quote }}
  labels: {{- include "quantfleet.labels" $ | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/managed-by: quantfleet
      app.kubernetes.io/component: build
  policyTypes: [Ingress]
{{- end }}
{{- end }}
