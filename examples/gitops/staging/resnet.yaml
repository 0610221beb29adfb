# Staging calibrates, quantizes and gates the model.
apiVersion: quantfleet.dev/v1alpha1
kind: QuantizedModel
metadata:
  name: resnet
spec:
  model:
    uri: hf://microsoft/resnet-50
  calibration:
    data: {uri: s3://photos/calibration, secretRef: {name: s3}}
  gate:
    data: {uri: s3://photos/labelled, secretRef: {name: s3}}
    maxDropPoints: 1.0
  serving:
    replicas: 1
    rollout:
      # One NPU is enough here, at the price of a gap during each update.
      allowDowntime: true
