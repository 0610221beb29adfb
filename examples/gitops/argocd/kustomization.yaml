# Add this folder under `components` in the kustomization that installs Argo CD.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - applicationset.yaml
configMapGenerator:
  - name: argocd-cm
    behavior: merge
    files:
      - resource.customizations.health.quantfleet.dev_QuantizedModel=health.lua
