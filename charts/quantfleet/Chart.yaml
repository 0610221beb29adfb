apiVersion: v2
name: quantfleet
description: Quantizes models, proves their accuracy and rolls them out to Furiosa NPUs
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
keywords: [operator, quantization, inference, npu, furiosa]
