{{/* Leaves room for the longest suffix in a name of 63 characters. */}}
{{- define "quantfleet.fullname" -}}
{{ .Release.Name | replace "." "-" | trunc 45 | trimSuffix "-" }}
{{- end }}

{{- define "quantfleet.labels" -}}
app.kubernetes.io/name: quantfleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" | trunc 63 }}
{{- end }}

{{- define "quantfleet.operatorSelector" -}}
app.kubernetes.io/name: quantfleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: operator
{{- end }}

{{/* Takes (dict "root" $ "name" NAME). */}}
{{- define "quantfleet.image" -}}
{{- $image := .root.Values.image -}}
{{- $reference := printf "%s/quantfleet-%s:%s" (trimSuffix "/" $image.registry) .name ($image.tag | default .root.Chart.AppVersion) -}}
{{ get .root.Values.images .name | default (trimPrefix "/" $reference) }}
{{- end }}

{{/* Empty unless the cluster gives pods their user and groups. */}}
{{- define "quantfleet.assignedUserIds" -}}
{{- $detected := .Capabilities.APIVersions.Has "security.openshift.io/v1" -}}
{{ if ternary $detected .Values.openShift (kindIs "invalid" .Values.openShift) }}true{{ end }}
{{- end }}

{{- define "quantfleet.podSecurityContext" -}}
runAsNonRoot: true
{{- if not (include "quantfleet.assignedUserIds" .) }}
runAsUser: 65532
runAsGroup: 65532
{{- end }}
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{- define "quantfleet.securityContext" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{- define "quantfleet.priorityClass" -}}
{{- $class := .Values.serving.priorityClass -}}
{{ $class.name | default (ternary (printf "%s-serving" (include "quantfleet.fullname" .)) "" $class.create) }}
{{- end }}

{{/* The operator's `Settings`. */}}
{{- define "quantfleet.settings" -}}
{{- $name := include "quantfleet.fullname" . -}}
{{- if and .Values.store.secretName (not .Values.store.url) }}
{{- fail "store.secretName applies only with store.url; the bundled store needs no Secret" }}
{{- end -}}
images:
  {{- range list "build" "serve" "warboy" "rngd" }}
  {{ . }}: {{ include "quantfleet.image" (dict "root" $ "name" .) | quote }}
  {{- end }}
  furiosaLlm: {{ .Values.images.furiosaLLM | quote }}
  pullPolicy: {{ .Values.image.pullPolicy }}
  pullSecrets: [{{ range .Values.imagePullSecrets }}{{ .name | quote }}, {{ end }}]
storeUrl: {{ .Values.store.url | default (printf "http://%s-store.%s.svc:5000" $name .Release.Namespace) | quote }}
storeBundled: {{ not .Values.store.url }}
{{- with .Values.store.secretName }}
storeSecret: {{ . | quote }}
{{- end }}
{{- with .Values.store.caBundle }}
{{- if not (regexMatch "^(oci|https)://" $.Values.store.url) }}
{{- fail "store.caBundle applies only with a store.url that starts with oci:// or https://" }}
{{- end }}
{{- /* Only the certificates, so that neither a comment nor a line ending makes every model a new revision. */}}
{{- $lines := regexReplaceAll "\\s*\n\\s*" . "\n" }}
{{- $pem := regexFindAll "-----BEGIN CERTIFICATE-----\n[A-Za-z0-9+/=\n]+\n-----END CERTIFICATE-----" $lines -1 | join "\n" }}
{{- if or (not $pem) (contains "PRIVATE KEY" .) }}
{{- fail "store.caBundle must hold certificates in PEM and no key; give the text of a ca.crt, as with --set-file" }}
{{- end }}
{{- if gt (len $pem) 16384 }}
{{- fail "store.caBundle is over 16 KiB, and every pod carries it; give your own CA alone, as the public ones are trusted already" }}
{{- end }}
storeCaBundle: {{ toJson $pem }}
{{- end }}
{{- with (.Values.signing).secretName }}
{{- if eq . $.Values.store.secretName }}
{{- fail "signing.secretName must differ from store.secretName, which every Job and server mounts" }}
{{- end }}
signingSecret: {{ . | quote }}
{{- end }}
{{- with (.Values.signing).trustedKeys }}
trustedKeys:
  {{- range $index, $key := . }}
  {{- /* However a key was saved, it is the same key, and must not make every model a new revision. */}}
  {{- $pem := regexReplaceAll "\\s*\n\\s*" (trimPrefix "\ufeff" $key | trim) "\n" }}
  {{- if not (regexMatch "^-----BEGIN PUBLIC KEY-----\n[A-Za-z0-9+/=\n]+\n-----END PUBLIC KEY-----$" $pem) }}
  {{- fail (printf "signing.trustedKeys[%d] is not one public key; give the text of a cosign.pub, as with --set-file" $index) }}
  {{- end }}
  - {{ toJson $pem }}
  {{- end }}
{{- end }}
simulateNpus: {{ .Values.simulateNPUs }}
{{- with include "quantfleet.priorityClass" . }}
servingPriorityClass: {{ . | quote }}
{{- end }}
{{- with .Values.serving.nodeCachePath }}
nodeCachePath: {{ . | quote }}
{{- end }}
{{- if not (kindIs "invalid" .Values.serving.deviceGroupId) }}
deviceGroupId: {{ .Values.serving.deviceGroupId | int64 }}
{{- end }}
jobEnv: {{ .Values.jobs.env | default list | toJson }}
jobResources: {{ .Values.jobs.resources | default dict | toJson }}
rngdJobResources: {{ .Values.rngd.jobResources | default dict | toJson }}
allowUnconfinedSeccomp: {{ .Values.rngd.allowUnconfinedSeccomp }}
{{- if include "quantfleet.assignedUserIds" . }}
assignedUserIds: true
{{- end }}
maxConcurrentBuilds: {{ .Values.jobs.maxConcurrent | int }}
lease: {namespace: {{ .Release.Namespace | quote }}, name: {{ $name }}-operator}
httpHost: ""
httpPort: 8080
logFormat: {{ .Values.operator.logFormat }}
logLevel: {{ .Values.operator.logLevel }}
{{- end }}
