# Production serves the very bytes that staging gated, and never sees the data.
apiVersion: quantfleet.dev/v1alpha1
kind: QuantizedModel
metadata:
  name: resnet
spec:
  artifact:
    # Replace it with what this prints:
    #   quantfleet promote resnet -n models-staging --to registry.example.com/models/resnet
    uri: oci://registry.example.com/models/resnet@sha256:0000000000000000000000000000000000000000000000000000000000000000
    secretRef: {name: registry}
  serving:
    placement: EveryNode
    rollout:
      steps: [10, 50]
      pauseSeconds: 300
      maxUnavailable: 5%
