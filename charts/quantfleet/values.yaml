image:
  # Images are REGISTRY/quantfleet-NAME:TAG, as `make images` builds them.
  registry: ""
  # The chart's appVersion when empty.
  tag: ""
  pullPolicy: IfNotPresent

# Replaces one image's whole reference, for example to pin a digest.
images:
  operator: ""
  store: ""
  build: ""
  serve: ""
  warboy: ""
  rngd: ""
  # Furiosa's own, which serves on RNGD. A model that another release compiled gets that release's tag.
  furiosaLLM: docker.io/furiosaai/furiosa-llm:2026.4.0

# Such as [{name: registry}]. Jobs and servers look for these Secrets in their model's namespace.
imagePullSecrets: []

# Pods request and land on NPUs as in production, but compute a simulation on the CPU.
simulateNPUs: false

# Whether the cluster gives each pod its user and groups. When null, true on OpenShift.
openShift: null

# Confines the operator and its rights to these namespaces. Empty means all.
watchNamespaces: []

operator:
  # A second replica stands by, and takes over through a Lease.
  replicas: 1
  logFormat: json
  logLevel: info
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  # When empty, replicas prefer different nodes.
  affinity: {}
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}

jobs:
  # How many builds run at once in the cluster. The rest queue, and namespaces take turns.
  maxConcurrent: 4
  # For every Job, such as HF_ENDPOINT or HTTPS_PROXY. A resource's spec.jobs overrides both of these.
  env: []
  resources:
    requests: {cpu: 500m, memory: 1Gi}

serving:
  # Puts a model's NPU pods first in line for a device that its rollout has freed.
  priorityClass:
    create: true
    # RELEASE-serving when empty. With create: false, an existing class, or none.
    name: ""
    value: 1000
    preemptionPolicy: Never
  # A folder on each node where servers keep artifacts. It is a hostPath, which `restricted` refuses.
  nodeCachePath: ""
  # The ID of the nodes' group `furiosa`, which may open the NPUs: `getent group furiosa` there.
  deviceGroupId: null

rngd:
  # furiosa-llm runs only with the seccomp profile Unconfined. Until this is true, no model serves on an RNGD.
  allowUnconfinedSeccomp: false
  # In place of jobs.resources, for the Jobs that convert and score a language model and compile its kernels.
  jobResources:
    requests: {cpu: "4", memory: 16Gi}

store:
  # Your own registry, such as oci://registry.example.com/quantfleet. Empty installs the bundled store.
  url: ""
  # With url: a dockerconfigjson Secret of this name in each model's namespace.
  secretName: ""
  # With url: the certificates of the registry's private CA in PEM, as with --set-file.
  caBundle: ""
  # With secretName: a CronJob that renews a login that expires, as ECR's does after 12 hours.
  renewal:
    # Where it renews that Secret. They all get the same login. Empty installs no CronJob.
    namespaces: []
    # Its identity, such as {eks.amazonaws.com/role-arn: ...}, or keys among the command's variables.
    serviceAccountAnnotations: {}
    env: []
    # Every 30 minutes when empty.
    schedule: ""
    # An image with `sh`, a command in it that prints the password, and the user that it is for.
    # When empty, those of ECR: public.ecr.aws/aws-cli/aws-cli, `aws ecr get-login-password` and AWS.
    image: ""
    command: []
    username: ""
  persistence:
    enabled: true
    size: 50Gi
    storageClass: ""
    existingClaim: ""
  # How long the bundled store keeps what no resource needs, such as cached stages.
  retention: 7d
  cleanupInterval: 1h
  # The most that one namespace may keep in the bundled store, such as 20Gi. Empty means no limit.
  quota: ""
  resources:
    requests: {cpu: 100m, memory: 192Mi}
  nodeSelector: {}
  tolerations: []

signing:
  # A Secret of this name in each model's namespace, with cosign.key and cosign.password.
  # Every artifact that passes its gate is then signed before it rolls out.
  secretName: ""
  # Public keys, each the text of a cosign.pub. Imports and servers then refuse what none of them has signed.
  trustedKeys: []

crd:
  # Turn it off for a second release in one cluster, or where another tool applies the CRD.
  install: true

rbac:
  # Adds QuantizedModels to the built-in view, edit and admin roles.
  aggregateRoles: true

networkPolicy:
  enabled: false
  # The namespaces, besides the release's own, that may read the operator's metrics.
  metricsFrom: [monitoring]

monitoring:
  # Both need the Prometheus Operator's CRDs.
  podMonitor:
    enabled: false
  rules:
    enabled: false
  # A ConfigMap for Grafana's sidecar.
  dashboard:
    enabled: false
  # Added to these objects, for a Prometheus that selects them by label.
  labels: {}
