# A YOLO detector on Warboy. Export yours to ONNX, and put it and a data set on the claim `models`.
# Its layout, its classes and the size of its pictures are read from the file.
apiVersion: quantfleet.dev/v1alpha1
kind: QuantizedModel
metadata:
  name: detector
spec:
  target: Warboy
  model:
    uri: pvc://models/detector.onnx
    detection:
      clip: true # No box reaches beyond the picture.
  calibration:
    data:
      uri: pvc://models/objects # A YOLO folder with data.yaml, or COCO JSON with its pictures.
      split: train
    samples: 64
  gate:
    data:
      uri: pvc://models/objects
      split: val # At least 200 pictures.
    maxDropPoints: 1.0 # Of mAP.
