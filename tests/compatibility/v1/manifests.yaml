apiVersion: quantfleet.dev/v1alpha1
kind: QuantizedModel
metadata: {name: minimal}
spec:
  target: CPU
  model: {uri: hf://org/model}
  calibration:
    data: {uri: pvc://data/train.csv}
---
apiVersion: quantfleet.dev/v1alpha1
kind: QuantizedModel
metadata: {name: text-1.0}
spec:
  target: CPU
  model: {uri: hf://org/model@main, secretRef: {name: hub}, task: TextClassification, maxLength: 128}
  optimization: {opset: 17, iterations: 3, fusions: [Attention, EmbedLayerNorm]}
  calibration:
    data: {uri: hf://org/data, split: train, columns: {text: sentence, label: label}}
    samples: 256
    seed: 7
    method: Percentile
    percentile: 99.9
    symmetric: false
  quantization:
    approach: Static
    searchSeconds: 120
    format: QDQ
    weightType: Int8
    activationType: UInt8
    perChannel: true
    reduceRange: true
    excludeGroups: [Softmax]
  gate:
    data: {uri: "configmap://rows/dev.tsv"}
    metric: accuracy
    maxDropPoints: 0.5
    minAgreementPercent: 95
    requireConfidence: true
    minSamples: 500
    maxSamples: 2000
  report: {batchSizes: [1, 8], inputLengths: [64]}
  jobs: {backoffLimit: 2, resources: {limits: {memory: 4Gi}}}
  serving:
    replicas: 4
    service: {type: ClusterIP}
    rollout: {steps: [25, 50], pauseSeconds: 30, deadlineSeconds: 600, allowDowntime: false}
    selfCheck: {tolerance: 0.2}
    server: {maxBatchSize: 8, tokenSecretRef: {name: callers}}
---
apiVersion: quantfleet.dev/v1alpha1
kind: QuantizedModel
metadata: {name: resnet}
spec:
  target: Warboy
  model: {uri: "https://models.example.com/resnet.onnx", image: {mean: [0.5], std: [0.5]}, labels: [cat, dog]}
  calibration:
    data: {uri: s3://photos/calibration, secretRef: {name: s3}}
    method: MinMax
  warboy: {processingElements: 1, batchSize: 4, calibrator: Furiosa, uint8Input: true}
  serving:
    placement: EveryNode
    nodeSelector: {pool: npu}
    tolerations: [{key: npu, operator: Exists}]
---
apiVersion: quantfleet.dev/v1alpha1
kind: QuantizedModel
metadata: {name: promoted}
spec:
  target: Warboy
  suspend: true
  artifact:
    uri: oci://registry.example.com/models/resnet@sha256:ca802950f0364e0c446f1cc2eb00c255609d10469777b37e6a15473e869688f8
    secretRef: {name: registry}
---
apiVersion: quantfleet.dev/v1alpha1
kind: QuantizedModel
metadata:
  name: support
spec:
  target: RNGD
  model: {uri: hf://acme/support-llama-8b, secretRef: {name: hf}}
  gate:
    data: {uri: s3://datasets/held-out-chats.jsonl, secretRef: {name: s3}}
    maxPerplexityIncreasePercent: 2
    maxKLDivergence: 0.02
    minTop1AgreementPercent: 90
  rngd:
    maxModelLength: 8192
    allowNearestEntry: true
  jobs:
    scratch: {size: 100Gi}
  serving:
    server: {toolCallParser: llama3_json}
