{{- define "quantfleet.namespacedRules" -}}
# No verb here can change a resource's spec or metadata.
- {apiGroups: [quantfleet.dev], resources: [quantizedmodels], verbs: [get, list, watch]}
- {apiGroups: [quantfleet.dev], resources: [quantizedmodels/status], verbs: [patch]}
# Some clusters ask for this before a child may hold up its owner's deletion.
- {apiGroups: [quantfleet.dev], resources: [quantizedmodels/finalizers], verbs: [update]}
# Adopting a restored child changes its owner, for which some clusters ask for `delete`.
- {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, create, update, patch, delete]}
- {apiGroups: [""], resources: [services], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [apps], resources: [deployments, daemonsets], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, patch, delete]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, list, watch, create, patch, delete]}
# For serving.route. The kinds need not exist.
- {apiGroups: [gateway.networking.k8s.io], resources: [httproutes, grpcroutes], verbs: [list, create, patch, delete]}
# For serving.devices.deviceClassName, likewise. Kubernetes makes each pod's claim from the template.
- {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [get, create, patch, delete]}
# A rollout chooses which pod gives up its device.
- {apiGroups: [""], resources: [pods], verbs: [get, list, watch, patch, delete]}
# Only an Event tells that a Secret is missing, or that a quota refused a pod.
- {apiGroups: [""], resources: [events], verbs: [list, create]}
{{- end }}
{{- $name := printf "%s-operator" (include "quantfleet.fullname" .) }}
{{- $unique := printf "%s-%s" $name .Release.Namespace }}
{{- $subject := dict "kind" "ServiceAccount" "name" $name "namespace" .Release.Namespace | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "quantfleet.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $unique }}
  labels: {{- include "quantfleet.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
  {{- if not .Values.watchNamespaces }}
  {{- include "quantfleet.namespacedRules" . | nindent 2 }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $unique }}
  labels: {{- include "quantfleet.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $unique }}}
subjects: [{{ $subject }}]
{{- range .Values.watchNamespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $unique }}
  namespace: {{ . | quote }}
  labels: {{- include "quantfleet.labels" $ | nindent 4 }}
rules: {{- include "quantfleet.namespacedRules" $ | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $unique }}
  namespace: {{ . | quote }}
  labels: {{- include "quantfleet.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $unique }}}
subjects: [{{ $subject }}]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Release.Namespace }}
  labels: {{- include "quantfleet.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}-lease
  namespace: {{ .Release.Namespace }}
  labels: {{- include "quantfleet.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-lease}
subjects: [{{ $subject }}]
