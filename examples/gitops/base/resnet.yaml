# What every environment shares. Each overlay says where its artifact comes from.
apiVersion: quantfleet.dev/v1alpha1
kind: QuantizedModel
metadata:
  name: resnet
spec:
  target: Warboy
  serving:
    # Leave `replicas` out wherever an autoscaler sets it.
    rollout:
      deadlineSeconds: 600
