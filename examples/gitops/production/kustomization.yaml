apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: models-production
resources:
  - ../base
patches:
  - path: resnet.yaml
