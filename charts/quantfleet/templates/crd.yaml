{{- /* Helm never upgrades what is in a chart's crds/ folder, so the CRD is a template. */}}
{{- if .Values.crd.install }}
{{- $crd := .Files.Get "files/quantizedmodels.yaml" | fromYaml }}
{{- $_ := set $crd.metadata "labels" (include "quantfleet.labels" . | fromYaml) }}
{{- /* Deleting the CRD would delete every model. */}}
{{- $_ = set $crd.metadata "annotations" (dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false") }}
{{ toYaml $crd }}
{{- end }}
