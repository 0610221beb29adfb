{{- $name := include "quantfleet.fullname" . }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-view
  labels:
    {{- include "quantfleet.labels" . | nindent 4 }}
    {{- if .Values.rbac.aggregateRoles }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- end }}
rules:
  - apiGroups: [quantfleet.dev]
    resources: [quantizedmodels, quantizedmodels/status, quantizedmodels/scale]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-edit
  labels:
    {{- include "quantfleet.labels" . | nindent 4 }}
    {{- if .Values.rbac.aggregateRoles }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    {{- end }}
rules:
  - apiGroups: [quantfleet.dev]
    resources: [quantizedmodels]
    verbs: [get, list, watch, create, update, patch, delete, deletecollection]
  - apiGroups: [quantfleet.dev]
    resources: [quantizedmodels/scale]
    verbs: [get, update, patch]
