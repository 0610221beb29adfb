# One Application for each cluster that Argo CD knows with the label `environment: staging` or `production`.
apiVersion: argoproj.io/v1alpha1
kind: ApplicationSet
metadata:
  name: models
  namespace: argocd
spec:
  goTemplate: true
  goTemplateOptions: [missingkey=error]
  generators:
    - clusters:
        selector:
          matchExpressions:
            - {key: environment, operator: In, values: [staging, production]}
  template:
    metadata:
      name: "models-{{.nameNormalized}}"
    spec:
      project: default
      source:
        repoURL: https://git.example.com/platform/models.git
        targetRevision: main
        path: "examples/gitops/{{.metadata.labels.environment}}"
      destination:
        server: "{{.server}}"
        namespace: "models-{{.metadata.labels.environment}}"
      syncPolicy:
        automated: {prune: true, selfHeal: true}
        syncOptions: [CreateNamespace=true]
