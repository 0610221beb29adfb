# A Qwen3-8B fine-tune on RNGD, in FP8. Point the model and the chats at your own, and create their Secret:
#
#   kubectl create secret generic s3 --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=...
#
# furiosa-llm needs the chart's rngd.allowUnconfinedSeccomp=true, and a namespace whose Pod Security level
# is privileged.
apiVersion: quantfleet.dev/v1alpha1
kind: QuantizedModel
metadata:
  name: qwen3
spec:
  target: RNGD
  model:
    uri: s3://models/support-qwen3-8b # A Hugging Face folder with safetensors and a chat template.
    secretRef: {name: s3}
  gate:
    data:
      uri: s3://chats/held-out.jsonl # Rows of {"messages": [...]} that the fine-tune was not trained on.
      secretRef: {name: s3}
  rngd:
    maxModelLength: 8192
  jobs:
    scratch: {size: 100Gi} # For the float weights and their FP8 copy. Without it, the node's own disk.
  serving:
    replicas: 2 # Each takes one RNGD at this size.
    resources: # What Furiosa recommends for one device.
      requests: {cpu: 10, memory: 100Gi}
      limits: {cpu: 10, memory: 100Gi}
    server:
      reasoningParser: qwen3
      toolCallParser: hermes
