{{- if not .Values.store.url }}
{{- $name := printf "%s-store" (include "quantfleet.fullname" .) }}
{{- $persistence := .Values.store.persistence }}
{{- $selector := dict "app.kubernetes.io/name" "quantfleet" "app.kubernetes.io/instance" .Release.Name "app.kubernetes.io/component" "store" }}
{{- $labels := merge (dict) $selector (include "quantfleet.labels" . | fromYaml) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  replicas: 1
  # One writer to the volume. Serving pods need the store only to start.
  strategy:
    type: Recreate
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml $labels | nindent 8 }}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes: tmp
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      securityContext: {{- include "quantfleet.podSecurityContext" . | nindent 8 }}
        fsGroupChangePolicy: OnRootMismatch
        {{- if not (include "quantfleet.assignedUserIds" .) }}
        fsGroup: 65532
        {{- end }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.store.nodeSelector }}
      nodeSelector: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.store.tolerations }}
      tolerations: {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: store
          image: {{ include "quantfleet.image" (dict "root" $ "name" "store") }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [python, -m, quantfleet_operator.store]
          args:
            - --data=/var/lib/store
            - --host=
            - --retention={{ .Values.store.retention }}
            - --cleanup-interval={{ .Values.store.cleanupInterval }}
            - --quota={{ .Values.store.quota }}
          ports:
            - name: http
              containerPort: 5000
              protocol: TCP
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{- toYaml .Values.store.resources | nindent 12 }}
          securityContext: {{- include "quantfleet.securityContext" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/store}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: data
          {{- if $persistence.enabled }}
          persistentVolumeClaim:
            claimName: {{ $persistence.existingClaim | default $name }}
          {{- else }}
          emptyDir: {}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector: {{- toYaml $selector | nindent 4 }}
  ports:
    - name: http
      port: 5000
      targetPort: http
      protocol: TCP
{{- if and $persistence.enabled (not $persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
  annotations:
    # Models outlive an uninstall, and their pods need these artifacts to restart.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $persistence.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests:
      storage: {{ $persistence.size }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  policyTypes: [Ingress]
  # From anywhere: the CLI comes through the API server, which no selector names. Every request needs a token.
  ingress:
    - ports:
        - {port: http, protocol: TCP}
{{- end }}
{{- end }}
