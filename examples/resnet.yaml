# ResNet-50 on Warboy. Point the two data sources at your own photos, and create their Secret:
#
#   kubectl create secret generic s3 --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
apiVersion: quantfleet.dev/v1alpha1
kind: QuantizedModel
metadata:
  name: resnet
spec:
  target: Warboy
  model:
    uri: hf://microsoft/resnet-50
  calibration:
    data:
      uri: s3://photos/calibration # Photos like those that the model will see. No labels needed.
      secretRef: {name: s3}
    samples: 128
  gate:
    data:
      uri: s3://photos/labelled # At least 200 others: a folder per class, or a metadata.csv.
      secretRef: {name: s3}
    maxDropPoints: 1.0
  serving:
    replicas: 2 # Each takes one NPU. `placement: EveryNode` runs one on every Warboy node instead.
