apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: models-staging
resources:
  - ../base
patches:
  - path: resnet.yaml
