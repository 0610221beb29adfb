{{- with .Values.serving.priorityClass }}
{{- if .create }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: {{ include "quantfleet.priorityClass" $ }}
  labels: {{- include "quantfleet.labels" $ | nindent 4 }}
  annotations:
    # Models outlive an uninstall, and a pod that names a missing class cannot be created.
    helm.sh/resource-policy: keep
value: {{ .value | int }}
preemptionPolicy: {{ .preemptionPolicy }}
description: Puts a model's pods first in line for an NPU that its rollout has freed.
{{- end }}
{{- end }}
