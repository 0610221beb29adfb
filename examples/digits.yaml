# A small convolutional network on a Warboy node, calibrated by furiosa-quantizer.
# `make demo` trains it on MNIST digits, and puts it and the images that it did not see on the claim `digits`.
apiVersion: quantfleet.dev/v1alpha1
kind: QuantizedModel
metadata:
  name: digits
spec:
  target: Warboy
  model:
    uri: pvc://digits/model
  calibration:
    data:
      uri: pvc://digits/images # A folder per class. The gate scores the images that calibration left.
    method: Percentile
