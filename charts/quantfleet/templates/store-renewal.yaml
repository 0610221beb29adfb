{{- /* The defaults are here, because `helm upgrade --reuse-values` brings none for a new value. */}}
{{- $renewal := .Values.store.renewal | default dict }}
{{- if $renewal.namespaces }}
{{- if not (and .Values.store.url .Values.store.secretName) }}
{{- fail "store.renewal applies only with store.url and store.secretName" }}
{{- end }}
{{- /* A CronJob's name has at most 52 characters. */}}
{{- $name := printf "%s-login" (include "quantfleet.fullname" .) }}
{{- $unique := printf "%s-%s" $name .Release.Namespace }}
{{- $namespaces := uniq $renewal.namespaces }}
{{- $host := (urlParse .Values.store.url).host }}
{{- $command := $renewal.command }}
{{- $env := dict "HOME" (dict "name" "HOME" "value" "/tmp") }}
{{- if not $command }}
{{- $ecr := "^[0-9]{12}\\.dkr[.-]ecr(?:-fips)?\\.([a-z0-9-]+)\\..+$" }}
{{- if not (regexMatch $ecr $host) }}
{{- fail (printf "store.renewal: %s is not ACCOUNT.dkr.ecr.REGION.amazonaws.com; for another registry, set store.renewal.image, .command and .username" $host) }}
{{- end }}
{{- $command = list "aws" "ecr" "get-login-password" (regexReplaceAll $ecr $host "--region=${1}") }}
{{- end }}
{{- /* As for sources, the node's own identity is used only when asked for. */}}
{{- $_ := set $env "AWS_EC2_METADATA_DISABLED" (dict "name" "AWS_EC2_METADATA_DISABLED" "value" "true") }}
{{- range $renewal.env }}
{{- $_ := unset $env .name }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "quantfleet.labels" . | nindent 4 }}
  {{- with $renewal.serviceAccountAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "quantfleet.labels" . | nindent 4 }}
spec:
  schedule: {{ $renewal.schedule | default "*/30 * * * *" | quote }}
  # A run that hangs, as beside a mesh's sidecar, must not hold up the next.
  concurrencyPolicy: Replace
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      backoffLimit: 2
      template:
        metadata:
          labels: {{- include "quantfleet.labels" . | nindent 12 }}
            app.kubernetes.io/component: login
            # An init container has no network until a mesh's sidecar has started.
            sidecar.istio.io/inject: "false"
          annotations:
            linkerd.io/inject: disabled
        spec:
          restartPolicy: Never
          serviceAccountName: {{ $name }}
          enableServiceLinks: false
          securityContext: {{- include "quantfleet.podSecurityContext" . | nindent 12 }}
            {{- if not (include "quantfleet.assignedUserIds" .) }}
            fsGroup: 65532
            {{- end }}
          {{- with .Values.imagePullSecrets }}
          imagePullSecrets: {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- with .Values.operator.nodeSelector }}
          nodeSelector: {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- with .Values.operator.tolerations }}
          tolerations: {{- toYaml . | nindent 12 }}
          {{- end }}
          initContainers:
            - name: fetch
              image: {{ $renewal.image | default "public.ecr.aws/aws-cli/aws-cli:2.31.0" | quote }}
              command: [sh, -c, 'exec "$@" >"$0"', /tmp/password]
              args: {{ toJson $command }}
              env:
                {{- range $env }}
                - {{ toJson . }}
                {{- end }}
                {{- range $renewal.env }}
                - {{ toJson . }}
                {{- end }}
              resources: &resources
                requests: {cpu: 50m, memory: 128Mi}
                limits: {memory: 512Mi}
              securityContext: {{- include "quantfleet.securityContext" . | nindent 16 }}
              terminationMessagePolicy: FallbackToLogsOnError
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
          containers:
            - name: renew
              image: {{ include "quantfleet.image" (dict "root" $ "name" "operator") }}
              imagePullPolicy: {{ .Values.image.pullPolicy }}
              command: [python, -m, quantfleet_operator.store.renewal]
              args:
                - {{ printf "--host=%s" $host | quote }}
                - {{ printf "--user=%s" ($renewal.username | default "AWS") | quote }}
                - {{ printf "--secret=%s" .Values.store.secretName | quote }}
                - --password-file=/tmp/password
                {{- range $namespaces }}
                - {{ . | quote }}
                {{- end }}
              resources: *resources
              securityContext: {{- include "quantfleet.securityContext" . | nindent 16 }}
              terminationMessagePolicy: FallbackToLogsOnError
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
          volumes:
            - name: tmp
              emptyDir: {medium: Memory}
{{- range $namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $unique }}
  namespace: {{ . | quote }}
  labels: {{- include "quantfleet.labels" $ | nindent 4 }}
rules:
  # Not `create`: whoever may create a Secret can have a service account's token put into it.
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $.Values.store.secretName | quote }}], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $unique }}
  namespace: {{ . | quote }}
  labels: {{- include "quantfleet.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $unique }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- end }}
