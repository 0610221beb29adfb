apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: quantizedmodels.quantfleet.dev
spec:
  group: quantfleet.dev
  scope: Namespaced
  names:
    kind: QuantizedModel
    plural: quantizedmodels
    singular: quantizedmodel
    shortNames:
    - qm
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.serving.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Target
      type: string
      jsonPath: .status.target
    - name: Phase
      type: string
      jsonPath: .status.phase
    - name: Metric
      type: string
      jsonPath: .status.servingRevision.gate.metric
      priority: 1
    - name: Float
      type: number
      jsonPath: .status.servingRevision.gate.float
    - name: Quantized
      type: number
      jsonPath: .status.servingRevision.gate.quantized
    - name: KL
      type: number
      jsonPath: .status.servingRevision.gate.klDivergence
      priority: 1
    - name: Ready
      type: integer
      jsonPath: .status.readyReplicas
    - name: Revision
      type: string
      jsonPath: .status.servingRevision.name
      priority: 1
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
      priority: 1
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    schema:
      openAPIV3Schema:
        type: object
        description: A model to quantize, gate on accuracy and serve.
        required:
        - spec
        properties:
          spec:
            type: object
            properties:
              target:
                enum:
                - CPU
                - Warboy
                - RNGD
                type: string
                description: The hardware that the model is quantized for and served on.
              model:
                type: object
                properties:
                  uri:
                    type: string
                    minLength: 1
                    maxLength: 2048
                    description: 'Where to read from: hf://, s3://, gs://, az://, oci://, https://, pvc://, configmap://
                      or MLflow''s models:/.'
                  secretRef:
                    type: object
                    properties:
                      name:
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        description: The name of a Secret in the resource's namespace.
                    required:
                    - name
                    description: A Secret with the source's credentials.
                  sha256:
                    type: string
                    maxLength: 64
                    pattern: ^[0-9a-f]{64}$
                    description: The checksum that a single file or archive must have.
                  useMetadataServer:
                    type: boolean
                    description: 'For s3://, gs:// and az://: without other credentials, ask the cloud''s metadata
                      server for an identity (GKE Workload Identity, a node''s role) instead of reading anonymously.
                      Default: false.'
                  plainHttp:
                    type: boolean
                    description: 'For oci://: the registry has no TLS. Default: false.'
                  task:
                    enum:
                    - TextClassification
                    - TokenClassification
                    - QuestionAnswering
                    - ImageClassification
                    - ObjectDetection
                    - Embedding
                    - ImageEmbedding
                    - Reranking
                    - Tensors
                    type: string
                    description: What the model does. Inferred from the model when unset.
                  file:
                    type: string
                    maxLength: 1024
                    pattern: ^.+\.onnx$
                    description: The ONNX file to use, relative to `uri`. Needed where there are several, or PyTorch
                      weights too.
                  output:
                    type: string
                    minLength: 1
                    maxLength: 1024
                    description: The output of an ONNX model that answers come from. Needed where several would
                      do.
                  labels:
                    type: array
                    items:
                      type: string
                      minLength: 1
                      maxLength: 1024
                    minItems: 1
                    maxItems: 32768
                    description: The names of the classes, tags or a regression's outputs, by index, in place of
                      the model's own.
                  maxLength:
                    type: integer
                    maximum: 131072
                    minimum: 8
                    description: The most tokens in one row. The model's own limit when unset, or at most 384 for
                      questions.
                  stride:
                    type: integer
                    maximum: 65536
                    minimum: 0
                    description: How many tokens the windows of a long text share, for QuestionAnswering and TokenClassification.
                      128 when unset, and never over half of a window.
                  allowNoAnswer:
                    type: boolean
                    description: 'Whether QuestionAnswering may answer with an empty text, for a model trained as
                      on SQuAD 2. Default: false.'
                  pooling:
                    enum:
                    - Mean
                    - CLS
                    - Max
                    - MeanSqrtLength
                    - WeightedMean
                    - LastToken
                    type: string
                    description: How token vectors become an Embedding. When unset, as sentence-transformers saved
                      it, or Mean.
                  normalize:
                    type: boolean
                    description: Whether an Embedding is scaled to length 1. When unset, as sentence-transformers
                      saved it, or not.
                  prompts:
                    type: object
                    additionalProperties:
                      type: string
                      maxLength: 4096
                    maxProperties: 32
                    description: What an Embedding puts before a text, by name, beside those that sentence-transformers
                      saved. A request names one, and the gate searches with `query` and `document`.
                  image:
                    type: object
                    properties:
                      height:
                        type: integer
                        maximum: 8192
                        minimum: 1
                        description: The height of the model's input.
                      width:
                        type: integer
                        maximum: 8192
                        minimum: 1
                        description: The width of the model's input.
                      fit:
                        enum:
                        - Stretch
                        - Letterbox
                        - Crop
                        type: string
                        description: 'How a picture meets that size: stretched, scaled whole onto a grey ground,
                          or scaled to cover it and cropped. For a model with no preprocessing of its own, Letterbox
                          if it is a YOLO, and Stretch if not.'
                      resizeShorterEdge:
                        type: integer
                        maximum: 8192
                        minimum: 1
                        description: Scales a picture's shorter edge to this, then crops the centre.
                      interpolation:
                        enum:
                        - Nearest
                        - Bilinear
                        - Bicubic
                        - Lanczos
                        type: string
                        description: The filter that resizes. Bilinear for a model with no preprocessing of its
                          own.
                      mean:
                        type: array
                        items:
                          type: number
                        minItems: 1
                        maxItems: 3
                        description: 'Subtracted from pixels that run from 0 to 1: one value, or one for each of
                          the model''s channels.'
                      std:
                        type: array
                        items:
                          type: number
                          exclusiveMinimum: true
                          minimum: 0
                        minItems: 1
                        maxItems: 3
                        description: 'Divides pixels after `mean`: one value, or one for each of the model''s channels.'
                      colors:
                        enum:
                        - RGB
                        - BGR
                        - Greyscale
                        type: string
                        description: The model's channels. When unset, Greyscale for one channel and RGB for three.
                      layout:
                        enum:
                        - NCHW
                        - NHWC
                        type: string
                        description: The order of an ONNX input's axes. Read from its shape when unset.
                    x-kubernetes-validations:
                    - rule: has(self.height) == has(self.width)
                      message: height and width go together; set both or neither
                      fieldPath: .width
                    - rule: '!has(self.resizeShorterEdge) || !has(self.fit) || self.fit == ''Crop'''
                      message: 'crops the picture; remove it, or set fit: Crop'
                      fieldPath: .resizeShorterEdge
                    description: How a picture becomes the model's input. What is set here replaces the model's
                      own preprocessing.
                  imagePreprocessing:
                    enum:
                    - Exact
                    - Fast
                    type: string
                    description: Exact gives the model the very pixels of its own preprocessing. Fast decodes JPEGs
                      at a reduced scale and gives nearly those. When unset, Fast if most of the gate's pictures
                      are JPEGs and it passes so.
                  detection:
                    type: object
                    properties:
                      layout:
                        enum:
                        - YOLOv5
                        - YOLOv8
                        - EndToEnd
                        - DETR
                        type: string
                        description: 'What the outputs hold. YOLOv5: centre, size, objectness and a score for each
                          class. YOLOv8, and later ones: the same without objectness. EndToEnd: corners, score and
                          class, after suppression. DETR: logits and boxes. Read from the model when unset.'
                      scoreThreshold:
                        type: number
                        maximum: 1
                        exclusiveMinimum: true
                        description: The least score of a detection, where a request sets none. 0.25 when unset,
                          and 0.5 for DETR.
                        minimum: 0
                      overlapThreshold:
                        type: number
                        maximum: 1
                        minimum: 0
                        description: A box is dropped if its intersection over union with a better one of its class
                          is above this, where a request sets no other. When unset, 0.7 for YOLOv5 and YOLOv8, and
                          no box is dropped for the others.
                      clip:
                        type: boolean
                        description: 'Whether boxes are cut off at the picture''s edges, in the gate as in the server.
                          Default: false.'
                    description: How a detector's outputs become boxes.
                  trustRemoteCode:
                    type: boolean
                    description: 'Whether Python code that comes with the model may run in the build. Pin a revision
                      if so. Default: false.'
                  allowPickle:
                    type: boolean
                    description: 'Whether weights may be read from pytorch_model.bin, a pickle, where there are
                      no safetensors. Default: false.'
                required:
                - uri
                x-kubernetes-validations:
                - rule: self.uri.matches('^((hf|s3|gs|az|oci|http|https|pvc|configmap)://.|models:/[^/])')
                  message: must start with one of hf://, s3://, gs://, az://, oci://, http://, https://, pvc://,
                    configmap://, models:/; local paths work only with `quantfleet build` and `quantfleet run`
                  fieldPath: .uri
                - rule: '!self.uri.matches(''^(pvc|configmap)://'') || self.uri.matches(''^(pvc|configmap)://([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?)(/|$)'')'
                  message: must name a claim or a ConfigMap in lower case, as in pvc://NAME/PATH
                  fieldPath: .uri
                - rule: '!has(self.useMetadataServer) || !self.useMetadataServer || self.uri.matches(''^(s3|gs|az)://'')'
                  message: applies only to s3://, gs:// and az://
                  fieldPath: .useMetadataServer
                - rule: '!has(self.plainHttp) || !self.plainHttp || self.uri.startsWith(''oci://'')'
                  message: applies only to oci://
                  fieldPath: .plainHttp
                description: The float model.
              optimization:
                type: object
                properties:
                  enabled:
                    type: boolean
                    description: 'Whether to simplify the float graph before it is quantized. Default: true.'
                  opset:
                    type: integer
                    maximum: 23
                    minimum: 13
                    description: The ONNX opset. When unset, 17 for an export, an ONNX file's own, or the target's
                      highest.
                  inlineFunctions:
                    type: boolean
                    description: 'Whether calls to the model''s functions are replaced by their bodies. Default:
                      true.'
                  foldConstants:
                    type: boolean
                    description: 'Whether what depends on no input is computed once. Default: true.'
                  foldInputSizeLimit:
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                    description: 'Operators with an input of more elements than this are not folded. Default: 8192.'
                  foldOutputSizeLimit:
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                    description: 'Operators that would grow the model by more elements than this are not folded.
                      Default: 262144.'
                  rewrite:
                    type: boolean
                    description: 'Whether patterns are replaced by simpler ones, such as batch normalization into
                      its convolution. Default: true.'
                  removeDeadCode:
                    type: boolean
                    description: 'Whether nodes and weights that no output needs are removed. Default: true.'
                  deduplicateInitializers:
                    type: boolean
                    description: 'Whether equal weights are stored once. Default: true.'
                  eliminateCommonSubexpressions:
                    type: boolean
                    description: 'Whether equal computations are done once. Default: true.'
                  iterations:
                    type: integer
                    maximum: 20
                    minimum: 1
                    description: 'The most rounds of folding and rewriting. Default: 2.'
                  fusions:
                    type: array
                    items:
                      enum:
                      - Attention
                      - EmbedLayerNorm
                      - SkipLayerNorm
                      - LayerNorm
                      - Gelu
                      - BiasGelu
                      type: string
                    maxItems: 6
                    description: Transformer blocks to turn into ONNX Runtime's fused operators. CPU only. EmbedLayerNorm
                      brings Attention with it.
                x-kubernetes-validations:
                - rule: '!has(self.enabled) || self.enabled || !(has(self.inlineFunctions) || has(self.foldConstants)
                    || has(self.foldInputSizeLimit) || has(self.foldOutputSizeLimit) || has(self.rewrite) || has(self.removeDeadCode)
                    || has(self.deduplicateInitializers) || has(self.eliminateCommonSubexpressions) || has(self.iterations)
                    || has(self.fusions))'
                  message: false leaves the other options without effect; remove them (opset may stay)
                  fieldPath: .enabled
                - rule: '!has(self.removeDeadCode) || self.removeDeadCode || (has(self.rewrite) && !self.rewrite)'
                  message: 'false is without effect while rewriting removes dead code too; set rewrite: false'
                  fieldPath: .removeDeadCode
                - rule: '!has(self.foldConstants) || self.foldConstants || !(has(self.foldInputSizeLimit) || has(self.foldOutputSizeLimit))'
                  message: false leaves foldInputSizeLimit and foldOutputSizeLimit without effect; remove them
                  fieldPath: .foldConstants
                description: How the float model is exported and simplified.
              calibration:
                type: object
                properties:
                  data:
                    type: object
                    properties:
                      uri:
                        type: string
                        minLength: 1
                        maxLength: 2048
                        description: 'Where to read from: hf://, s3://, gs://, az://, oci://, https://, pvc://,
                          configmap:// or MLflow''s models:/.'
                      secretRef:
                        type: object
                        properties:
                          name:
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            description: The name of a Secret in the resource's namespace.
                        required:
                        - name
                        description: A Secret with the source's credentials.
                      sha256:
                        type: string
                        maxLength: 64
                        pattern: ^[0-9a-f]{64}$
                        description: The checksum that a single file or archive must have.
                      useMetadataServer:
                        type: boolean
                        description: 'For s3://, gs:// and az://: without other credentials, ask the cloud''s metadata
                          server for an identity (GKE Workload Identity, a node''s role) instead of reading anonymously.
                          Default: false.'
                      plainHttp:
                        type: boolean
                        description: 'For oci://: the registry has no TLS. Default: false.'
                      split:
                        type: string
                        minLength: 1
                        maxLength: 256
                        description: The split to read, where the source has several. Unset, calibration prefers
                          the training split and the gate the validation split.
                      config:
                        type: string
                        minLength: 1
                        maxLength: 256
                        description: The configuration (subset) of a Hugging Face data set, such as sst2 in GLUE,
                          or a workbook's sheet.
                      format:
                        enum:
                        - CSV
                        - JSON
                        - JSONLines
                        - Parquet
                        - Arrow
                        - Excel
                        - Text
                        - CoNLL
                        - NPZ
                        - ImageFolder
                        - COCO
                        - YOLO
                        type: string
                        description: The files' format, where their names do not tell it. CSV covers every separator.
                      columns:
                        type: object
                        properties:
                          text:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The text, or the first text of a pair.
                          textPair:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The second text of a pair.
                          image:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The image, or the name of its file.
                          question:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The question, for question answering.
                          context:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The passage that holds the answer, for question answering.
                          tokens:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The words of a sentence, for token classification.
                          features:
                            type: array
                            items:
                              type: string
                              minLength: 1
                              maxLength: 256
                            minItems: 1
                            maxItems: 4096
                            description: 'For a model of tensors: the columns that fill its inputs, in the order
                              that it was trained on.'
                          label:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: 'The expected answer: a class, a score, a tag per word, or the accepted
                              answers.'
                          messages:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: 'For RNGD: a chat, as a list of turns with role and content (OpenAI) or
                              from and value (ShareGPT).'
                          prompt:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: 'For RNGD: what the user says, in a chat of one exchange.'
                          completion:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: 'For RNGD: what the assistant answers to `prompt`.'
                        x-kubernetes-validations:
                        - rule: has(self.prompt) == has(self.completion)
                          message: prompt and completion go together; set both or neither
                          fieldPath: .completion
                        - rule: '[has(self.text), has(self.messages), has(self.prompt)].filter(x, x).size() <= 1'
                          message: a row is one text or one chat; set only one of text, messages and prompt
                          fieldPath: .messages
                        description: Which column holds what, by name or by position from "1". Obvious columns are
                          found without it.
                      header:
                        type: boolean
                        description: Whether a CSV or TSV file has a row of column names. Detected when unset.
                      delimiter:
                        type: string
                        minLength: 1
                        maxLength: 1
                        description: The character between the cells of a CSV or TSV file. Detected when unset.
                      encoding:
                        type: string
                        minLength: 1
                        maxLength: 32
                        description: The encoding of text files, such as cp1250. Detected when unset.
                      labelMap:
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                        maxProperties: 30000
                        description: 'From a label in the data to the model''s class: its name, its index, or -1
                          for unlabelled.'
                      firstClassIndex:
                        type: integer
                        maximum: 1
                        minimum: 0
                        description: Declares that numeric labels are class indices, counted from this number.
                      boxFormat:
                        enum:
                        - XYWH
                        - XYXY
                        - CXCYWH
                        type: string
                        description: 'For a column of objects: whether a box is its left, top, width and height
                          (XYWH), its left, top, right and bottom (XYXY), or its centre, width and height (CXCYWH).
                          Needed where the boxes do not show it.'
                      ignoreLabels:
                        type: boolean
                        description: 'Read the data as unlabelled, whatever labels it has. Default: false.'
                      maxUnreadablePercent:
                        type: number
                        maximum: 50
                        minimum: 0
                        description: 'The share of rows that may be unreadable. They are skipped and counted; more
                          stop the build. Default: 5.'
                      maxReadMegabytes:
                        type: integer
                        maximum: 10000000
                        minimum: 1
                        description: 'Where a split''s shards add up to more than this, only a seeded choice of
                          them is fetched. Default: 4000.'
                    required:
                    - uri
                    x-kubernetes-validations:
                    - rule: self.uri.matches('^((hf|s3|gs|az|oci|http|https|pvc|configmap)://.|models:/[^/])')
                      message: must start with one of hf://, s3://, gs://, az://, oci://, http://, https://, pvc://,
                        configmap://, models:/; local paths work only with `quantfleet build` and `quantfleet run`
                      fieldPath: .uri
                    - rule: '!self.uri.matches(''^(pvc|configmap)://'') || self.uri.matches(''^(pvc|configmap)://([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?)(/|$)'')'
                      message: must name a claim or a ConfigMap in lower case, as in pvc://NAME/PATH
                      fieldPath: .uri
                    - rule: '!has(self.useMetadataServer) || !self.useMetadataServer || self.uri.matches(''^(s3|gs|az)://'')'
                      message: applies only to s3://, gs:// and az://
                      fieldPath: .useMetadataServer
                    - rule: '!has(self.plainHttp) || !self.plainHttp || self.uri.startsWith(''oci://'')'
                      message: applies only to oci://
                      fieldPath: .plainHttp
                    - rule: '!has(self.ignoreLabels) || !self.ignoreLabels || !(has(self.labelMap) || has(self.firstClassIndex))'
                      message: cannot be combined with labelMap or firstClassIndex
                      fieldPath: .ignoreLabels
                    description: Inputs like those that the model will see. Labels are not needed.
                  samples:
                    type: integer
                    maximum: 100000
                    minimum: 1
                    description: 'How many rows to calibrate on. Default: 128.'
                  seed:
                    type: integer
                    maximum: 2147483647
                    minimum: 0
                    description: 'Decides which rows are sampled, for calibration and for the gate. Default: 0.'
                  method:
                    enum:
                    - Auto
                    - MinMax
                    - Entropy
                    - Percentile
                    - MSE
                    - SQNR
                    - MovingAverage
                    type: string
                    description: 'How a tensor''s range is chosen from its values. MovingAverage averages each row''s
                      minimum and maximum. Naming a method asks for static quantization. Default: Auto.'
                  symmetric:
                    type: boolean
                    description: Whether activations are quantized symmetrically around zero.
                  percentile:
                    type: number
                    maximum: 100
                    exclusiveMinimum: true
                    description: 'The share of values, in percent, that the Percentile method keeps in range. Default:
                      99.99.'
                    minimum: 50
                required:
                - data
                x-kubernetes-validations:
                - rule: '!has(self.percentile) || (has(self.method) && self.method == ''Percentile'')'
                  message: 'applies only with method: Percentile'
                  fieldPath: .percentile
                description: The data and the method that tensor ranges come from.
              quantization:
                type: object
                properties:
                  approach:
                    enum:
                    - Auto
                    - Static
                    - Dynamic
                    - None
                    type: string
                    description: 'Static uses calibrated ranges, Dynamic measures them on each request, None serves
                      the float model. Default: Auto.'
                  searchSeconds:
                    type: integer
                    maximum: 86400
                    minimum: 0
                    description: 'How long the search for a recipe may take. It stops sooner when nothing left can
                      do better, and always tries one recipe. Default: 480.'
                  engine:
                    enum:
                    - ONNXRuntime
                    - OpenVINO
                    type: string
                    description: What runs the model, at the gate and in the pods. Searched when unset. CPU only.
                  format:
                    enum:
                    - QDQ
                    - QOperator
                    type: string
                    description: 'How a static graph is written: float operators between quantize and dequantize
                      nodes (QDQ, when unset), or integer operators. CPU only.'
                  weightType:
                    enum:
                    - Int8
                    - UInt8
                    - Int16
                    - Int4
                    - UInt4
                    - Float8
                    type: string
                    description: The type of quantized weights; Int8 when unset. CPU only.
                  activationType:
                    enum:
                    - UInt8
                    - Int8
                    - UInt16
                    - Int16
                    - Float8
                    type: string
                    description: The type of statically quantized activations; UInt8 when unset. CPU only.
                  perChannel:
                    type: boolean
                    description: Whether each output channel of a weight has its own scale. Searched when unset.
                      CPU only.
                  reduceRange:
                    type: boolean
                    description: Whether weights give up one bit, which is faster on CPUs without VNNI. Searched
                      when unset. CPU only.
                  symmetricWeights:
                    type: boolean
                    description: Whether weights are quantized symmetrically around zero. When unset, signed types
                      are. CPU only.
                  minRealRange:
                    type: number
                    maximum: 1000
                    exclusiveMinimum: true
                    description: Narrower ranges are widened to this, which keeps scales away from zero. CPU only.
                    minimum: 0
                  smoothing:
                    type: boolean
                    description: Whether activation outliers are scaled down, and the weights of the next matrix
                      product scaled up to match. Searched when unset. CPU only.
                  biasCorrection:
                    type: boolean
                    description: Whether each layer makes up for the mean error that rounding gives it. When unset,
                      it does on the CPU, and is searched on Warboy.
                  equalization:
                    enum:
                    - None
                    - Weights
                    - Full
                    type: string
                    description: Evens out the channels of a convolutional network's activations, in static quantization.
                      Weights only rescales weights. Full reaches through SiLUs too, and adds a 1x1 depthwise Conv
                      to each. Searched when unset.
                  learnedRounding:
                    type: boolean
                    description: Whether weights are rounded so that each layer's results change least. Searched
                      when unset. On the CPU it covers convolutions, in static quantization.
                  tunedRanges:
                    type: boolean
                    description: Whether the layers that do most harm get ranges of their own, chosen by their effect
                      on the answers. Searched when unset. Warboy only.
                  operatorTypes:
                    type: array
                    items:
                      type: string
                      minLength: 1
                      maxLength: 512
                    minItems: 1
                    maxItems: 64
                    description: The ONNX operators to quantize, such as MatMul and Conv. Searched when unset. CPU
                      only.
                  includeNodes:
                    type: array
                    items:
                      type: string
                      minLength: 1
                      maxLength: 512
                    minItems: 1
                    maxItems: 1024
                    description: Quantize only these nodes and those of includeGroups. A `*` matches any text. CPU
                      only.
                  includeGroups:
                    type: array
                    items:
                      enum:
                      - LayerNorm
                      - Gelu
                      - Residual
                      - Gather
                      - Softmax
                      - Attention
                      type: string
                    minItems: 1
                    maxItems: 6
                    description: Quantize only these kinds of node and includeNodes. CPU only.
                  excludeNodes:
                    type: array
                    items:
                      type: string
                      minLength: 1
                      maxLength: 512
                    maxItems: 1024
                    description: Nodes to keep in float. A `*` matches any text. When unset, the search may keep
                      the most sensitive layers in float. CPU only.
                  excludeGroups:
                    type: array
                    items:
                      enum:
                      - LayerNorm
                      - Gelu
                      - Residual
                      - Gather
                      - Softmax
                      - Attention
                      type: string
                    maxItems: 6
                    description: Kinds of node to keep in float. CPU only.
                  overrides:
                    type: array
                    items:
                      type: object
                      properties:
                        tensor:
                          type: string
                          minLength: 1
                          maxLength: 512
                          description: The name of an activation or a weight in the float graph.
                        type:
                          enum:
                          - Int8
                          - UInt8
                          - Int16
                          - UInt16
                          type: string
                          description: The type that it is quantized to.
                        symmetric:
                          type: boolean
                          description: Whether its range is symmetric around zero.
                        min:
                          type: number
                          maximum: 0
                          description: The low end of its range, in place of the measured one.
                        max:
                          type: number
                          minimum: 0
                          description: The high end of its range, in place of the measured one.
                        scale:
                          type: array
                          items:
                            type: number
                            exclusiveMinimum: true
                            minimum: 0
                          minItems: 1
                          maxItems: 65536
                          description: 'The size of one step, in place of a range: one value, or with `axis` one
                            for each channel.'
                        zeroPoint:
                          type: array
                          items:
                            type: integer
                          minItems: 1
                          maxItems: 65536
                          description: The integer that stands for zero, for each value of `scale`.
                        axis:
                          type: integer
                          maximum: 7
                          minimum: -8
                          description: 'For a weight: the axis along which each channel has its own scale.'
                      required:
                      - tensor
                      x-kubernetes-validations:
                      - rule: has(self.type) || has(self.symmetric) || has(self.min) || has(self.max) || has(self.scale)
                          || has(self.axis)
                        message: 'needs something to override: type, symmetric, min, max, scale or axis'
                        fieldPath: .tensor
                      - rule: has(self.scale) == has(self.zeroPoint) && (!has(self.scale) || (size(self.scale) ==
                          size(self.zeroPoint) && (has(self.axis) || size(self.scale) == 1)))
                        message: 'scale and zeroPoint go together: one of each, or with axis one for every channel'
                        fieldPath: .zeroPoint
                      - rule: '!has(self.scale) || !(has(self.symmetric) || has(self.min) || has(self.max))'
                        message: leaves symmetric, min and max without effect; remove them
                        fieldPath: .scale
                      - rule: '!has(self.axis) || !(has(self.min) || has(self.max))'
                        message: gives each channel a range of its own; remove min and max
                        fieldPath: .axis
                      - rule: '!has(self.min) || !has(self.max) || self.min < self.max'
                        message: must be above min
                        fieldPath: .max
                    minItems: 1
                    maxItems: 256
                    description: Settings of single tensors, in static quantization. CPU only.
                  forceQuantize:
                    type: boolean
                    description: 'Whether operators that only move values, such as MaxPool and Reshape, are quantized
                      even where their input is not: ONNX Runtime''s ForceQuantizeNoInputCheck, in static quantization.
                      CPU only.'
                  subgraphs:
                    type: boolean
                    description: Whether dynamic quantization reaches into the bodies of If, Loop and Scan. CPU
                      only.
                x-kubernetes-validations:
                - rule: '!has(self.format) || !has(self.approach) || self.approach in [''Auto'', ''Static'']'
                  message: 'applies only with approach: Static or Auto'
                  fieldPath: .format
                - rule: '!has(self.activationType) || !has(self.approach) || self.approach in [''Auto'', ''Static'']'
                  message: 'applies only with approach: Static or Auto'
                  fieldPath: .activationType
                - rule: '!has(self.overrides) || !has(self.approach) || self.approach in [''Auto'', ''Static'']'
                  message: 'applies only with approach: Static or Auto'
                  fieldPath: .overrides
                - rule: '!has(self.equalization) || !has(self.approach) || self.approach in [''Auto'', ''Static'']'
                  message: 'applies only with approach: Static or Auto'
                  fieldPath: .equalization
                - rule: '!has(self.forceQuantize) || !has(self.approach) || self.approach in [''Auto'', ''Static'']'
                  message: 'applies only with approach: Static or Auto'
                  fieldPath: .forceQuantize
                - rule: '!has(self.subgraphs) || !has(self.approach) || self.approach in [''Auto'', ''Dynamic'']'
                  message: 'applies only with approach: Dynamic or Auto'
                  fieldPath: .subgraphs
                description: The recipe. Whatever is Auto or unset is searched; whatever is set is obeyed.
              gate:
                type: object
                properties:
                  data:
                    type: object
                    properties:
                      uri:
                        type: string
                        minLength: 1
                        maxLength: 2048
                        description: 'Where to read from: hf://, s3://, gs://, az://, oci://, https://, pvc://,
                          configmap:// or MLflow''s models:/.'
                      secretRef:
                        type: object
                        properties:
                          name:
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            description: The name of a Secret in the resource's namespace.
                        required:
                        - name
                        description: A Secret with the source's credentials.
                      sha256:
                        type: string
                        maxLength: 64
                        pattern: ^[0-9a-f]{64}$
                        description: The checksum that a single file or archive must have.
                      useMetadataServer:
                        type: boolean
                        description: 'For s3://, gs:// and az://: without other credentials, ask the cloud''s metadata
                          server for an identity (GKE Workload Identity, a node''s role) instead of reading anonymously.
                          Default: false.'
                      plainHttp:
                        type: boolean
                        description: 'For oci://: the registry has no TLS. Default: false.'
                      split:
                        type: string
                        minLength: 1
                        maxLength: 256
                        description: The split to read, where the source has several. Unset, calibration prefers
                          the training split and the gate the validation split.
                      config:
                        type: string
                        minLength: 1
                        maxLength: 256
                        description: The configuration (subset) of a Hugging Face data set, such as sst2 in GLUE,
                          or a workbook's sheet.
                      format:
                        enum:
                        - CSV
                        - JSON
                        - JSONLines
                        - Parquet
                        - Arrow
                        - Excel
                        - Text
                        - CoNLL
                        - NPZ
                        - ImageFolder
                        - COCO
                        - YOLO
                        type: string
                        description: The files' format, where their names do not tell it. CSV covers every separator.
                      columns:
                        type: object
                        properties:
                          text:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The text, or the first text of a pair.
                          textPair:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The second text of a pair.
                          image:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The image, or the name of its file.
                          question:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The question, for question answering.
                          context:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The passage that holds the answer, for question answering.
                          tokens:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: The words of a sentence, for token classification.
                          features:
                            type: array
                            items:
                              type: string
                              minLength: 1
                              maxLength: 256
                            minItems: 1
                            maxItems: 4096
                            description: 'For a model of tensors: the columns that fill its inputs, in the order
                              that it was trained on.'
                          label:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: 'The expected answer: a class, a score, a tag per word, or the accepted
                              answers.'
                          messages:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: 'For RNGD: a chat, as a list of turns with role and content (OpenAI) or
                              from and value (ShareGPT).'
                          prompt:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: 'For RNGD: what the user says, in a chat of one exchange.'
                          completion:
                            type: string
                            minLength: 1
                            maxLength: 256
                            description: 'For RNGD: what the assistant answers to `prompt`.'
                        x-kubernetes-validations:
                        - rule: has(self.prompt) == has(self.completion)
                          message: prompt and completion go together; set both or neither
                          fieldPath: .completion
                        - rule: '[has(self.text), has(self.messages), has(self.prompt)].filter(x, x).size() <= 1'
                          message: a row is one text or one chat; set only one of text, messages and prompt
                          fieldPath: .messages
                        description: Which column holds what, by name or by position from "1". Obvious columns are
                          found without it.
                      header:
                        type: boolean
                        description: Whether a CSV or TSV file has a row of column names. Detected when unset.
                      delimiter:
                        type: string
                        minLength: 1
                        maxLength: 1
                        description: The character between the cells of a CSV or TSV file. Detected when unset.
                      encoding:
                        type: string
                        minLength: 1
                        maxLength: 32
                        description: The encoding of text files, such as cp1250. Detected when unset.
                      labelMap:
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                        maxProperties: 30000
                        description: 'From a label in the data to the model''s class: its name, its index, or -1
                          for unlabelled.'
                      firstClassIndex:
                        type: integer
                        maximum: 1
                        minimum: 0
                        description: Declares that numeric labels are class indices, counted from this number.
                      boxFormat:
                        enum:
                        - XYWH
                        - XYXY
                        - CXCYWH
                        type: string
                        description: 'For a column of objects: whether a box is its left, top, width and height
                          (XYWH), its left, top, right and bottom (XYXY), or its centre, width and height (CXCYWH).
                          Needed where the boxes do not show it.'
                      ignoreLabels:
                        type: boolean
                        description: 'Read the data as unlabelled, whatever labels it has. Default: false.'
                      maxUnreadablePercent:
                        type: number
                        maximum: 50
                        minimum: 0
                        description: 'The share of rows that may be unreadable. They are skipped and counted; more
                          stop the build. Default: 5.'
                      maxReadMegabytes:
                        type: integer
                        maximum: 10000000
                        minimum: 1
                        description: 'Where a split''s shards add up to more than this, only a seeded choice of
                          them is fetched. Default: 4000.'
                    required:
                    - uri
                    x-kubernetes-validations:
                    - rule: self.uri.matches('^((hf|s3|gs|az|oci|http|https|pvc|configmap)://.|models:/[^/])')
                      message: must start with one of hf://, s3://, gs://, az://, oci://, http://, https://, pvc://,
                        configmap://, models:/; local paths work only with `quantfleet build` and `quantfleet run`
                      fieldPath: .uri
                    - rule: '!self.uri.matches(''^(pvc|configmap)://'') || self.uri.matches(''^(pvc|configmap)://([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?)(/|$)'')'
                      message: must name a claim or a ConfigMap in lower case, as in pvc://NAME/PATH
                      fieldPath: .uri
                    - rule: '!has(self.useMetadataServer) || !self.useMetadataServer || self.uri.matches(''^(s3|gs|az)://'')'
                      message: applies only to s3://, gs:// and az://
                      fieldPath: .useMetadataServer
                    - rule: '!has(self.plainHttp) || !self.plainHttp || self.uri.startsWith(''oci://'')'
                      message: applies only to oci://
                      fieldPath: .plainHttp
                    - rule: '!has(self.ignoreLabels) || !self.ignoreLabels || !(has(self.labelMap) || has(self.firstClassIndex))'
                      message: cannot be combined with labelMap or firstClassIndex
                      fieldPath: .ignoreLabels
                    description: Rows to score on. When unset, rows of the calibration source that nothing else
                      used.
                  metric:
                    type: string
                    minLength: 1
                    maxLength: 64
                    description: The metric to score with, or `agreement` to compare with the float model whatever
                      the labels say. The task's own when unset.
                  maxDropPoints:
                    type: number
                    maximum: 100
                    minimum: 0
                    description: 'With labels: how many percentage points the metric may fall. Default: 1.0.'
                  minAgreementPercent:
                    type: number
                    maximum: 100
                    minimum: 0
                    description: 'Without labels: how closely the answers must agree with the float model''s. Set
                      without maxDropPoints, it holds for labelled rows too. For a detector it is mAP against the
                      float model''s boxes, and 80 when unset. Default: 95.0.'
                  minScore:
                    type: number
                    maximum: 100
                    minimum: 0
                    description: The least that the quantized model may score, in percent, whatever the float model
                      scores.
                  baseline:
                    type: object
                    properties:
                      maxDropPoints:
                        type: number
                        maximum: 100
                        minimum: 0
                        description: 'How many percentage points the new model may score below the serving revision,
                          on the same rows. For RNGD: by how many percent its perplexity may be higher. Default:
                          1.0.'
                    description: Refuses a model that is worse than the serving revision. When unset, that only
                      warns.
                  maxClassDropPoints:
                    type: number
                    maximum: 100
                    minimum: 0
                    description: How many percentage points a class's recall or precision, a slice's score or the
                      similarity of a tensor output's channels may fall. When unset, only a ruined class or output
                      fails.
                  slices:
                    type: array
                    items:
                      type: string
                      minLength: 1
                      maxLength: 256
                    minItems: 1
                    maxItems: 8
                    description: Columns of the gate's rows, such as a language or a camera. Each of their values
                      is judged by itself, against maxClassDropPoints or else the limit for all rows.
                  minNeighborsPercent:
                    type: number
                    maximum: 100
                    minimum: 0
                    description: 'For embeddings: how many of each row''s ten nearest neighbors must stay among
                      them. Default: 80.0.'
                  confidencePercent:
                    type: number
                    maximum: 99.9
                    minimum: 50
                    description: 'The level of the two-sided confidence interval around the drop. Default: 95.0.'
                  requireConfidence:
                    type: boolean
                    description: 'Whether the whole confidence interval must lie within the limit, and not just
                      the measured score. Default: false.'
                  minSamples:
                    type: integer
                    maximum: 1000000
                    minimum: 1
                    description: 'Fewer distinct rows than this stop the build, because they cannot give a verdict.
                      Default: 200.'
                  maxSamples:
                    type: integer
                    maximum: 1000000
                    minimum: 1
                    description: The most rows to score. When unset, 10,000 of `data`, or 1,000 of the calibration
                      source.
                  maxPerplexityIncreasePercent:
                    type: number
                    maximum: 1000
                    minimum: 0
                    description: 'For RNGD: how far perplexity may rise above the original''s. Default: 5.0.'
                  maxKLDivergence:
                    type: number
                    maximum: 100
                    minimum: 0
                    description: 'For RNGD: the mean KL divergence from the original''s next-token distribution,
                      in nats. Default: 0.05.'
                  minTop1AgreementPercent:
                    type: number
                    maximum: 100
                    minimum: 0
                    description: 'For RNGD: how often the likeliest next token must be the original''s. Default:
                      85.0.'
                  maxPerplexity:
                    type: number
                    exclusiveMinimum: true
                    description: 'For RNGD: the highest perplexity of a sound model on this text, original or quantized.
                      When unset, the square root of the vocabulary''s size, which is halfway to guessing.'
                    minimum: 1
                  minTokens:
                    type: integer
                    maximum: 10000000
                    minimum: 64
                    description: 'For RNGD: fewer scored tokens than this stop the build, because they cannot give
                      a verdict. Default: 4096.'
                  maxTokens:
                    type: integer
                    maximum: 10000000
                    minimum: 64
                    description: 'For RNGD: how many tokens to score, if the data has them. When unset, 16,384 or
                      minTokens.'
                  sequenceLength:
                    type: integer
                    maximum: 131072
                    minimum: 16
                    description: 'For RNGD: the most tokens that the model reads at once, to calibrate and to score.
                      When unset, 1,024 or the model''s limit.'
                  original:
                    type: object
                    properties:
                      uri:
                        type: string
                        minLength: 1
                        maxLength: 2048
                        description: 'Where to read from: hf://, s3://, gs://, az://, oci://, https://, pvc://,
                          configmap:// or MLflow''s models:/.'
                      secretRef:
                        type: object
                        properties:
                          name:
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            description: The name of a Secret in the resource's namespace.
                        required:
                        - name
                        description: A Secret with the source's credentials.
                      sha256:
                        type: string
                        maxLength: 64
                        pattern: ^[0-9a-f]{64}$
                        description: The checksum that a single file or archive must have.
                      useMetadataServer:
                        type: boolean
                        description: 'For s3://, gs:// and az://: without other credentials, ask the cloud''s metadata
                          server for an identity (GKE Workload Identity, a node''s role) instead of reading anonymously.
                          Default: false.'
                      plainHttp:
                        type: boolean
                        description: 'For oci://: the registry has no TLS. Default: false.'
                    required:
                    - uri
                    x-kubernetes-validations:
                    - rule: self.uri.matches('^((hf|s3|gs|az|oci|http|https|pvc|configmap)://.|models:/[^/])')
                      message: must start with one of hf://, s3://, gs://, az://, oci://, http://, https://, pvc://,
                        configmap://, models:/; local paths work only with `quantfleet build` and `quantfleet run`
                      fieldPath: .uri
                    - rule: '!self.uri.matches(''^(pvc|configmap)://'') || self.uri.matches(''^(pvc|configmap)://([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?)(/|$)'')'
                      message: must name a claim or a ConfigMap in lower case, as in pvc://NAME/PATH
                      fieldPath: .uri
                    - rule: '!has(self.useMetadataServer) || !self.useMetadataServer || self.uri.matches(''^(s3|gs|az)://'')'
                      message: applies only to s3://, gs:// and az://
                      fieldPath: .useMetadataServer
                    - rule: '!has(self.plainHttp) || !self.plainHttp || self.uri.startsWith(''oci://'')'
                      message: applies only to oci://
                      fieldPath: .plainHttp
                    description: 'For RNGD, where the model is already in FP8: the float model that it was made
                      from, to compare with.'
                x-kubernetes-validations:
                - rule: '!has(self.maxTokens) || self.maxTokens >= (has(self.minTokens) ? self.minTokens : 4096)'
                  message: must be at least minTokens, which is 4096 unless set
                  fieldPath: .maxTokens
                - rule: '!has(self.maxSamples) || self.maxSamples >= (has(self.minSamples) ? self.minSamples : 200)'
                  message: must be at least minSamples, which is 200 unless set
                  fieldPath: .maxSamples
                description: The accuracy that the quantized model must prove before it takes traffic.
              report:
                type: object
                properties:
                  batchSizes:
                    type: array
                    items:
                      type: integer
                      maximum: 1024
                      minimum: 1
                    minItems: 1
                    maxItems: 8
                    description: The batch sizes to measure latency and throughput at.
                  inputLengths:
                    type: array
                    items:
                      type: integer
                      maximum: 32768
                      minimum: 1
                    minItems: 1
                    maxItems: 8
                    description: 'For text: the lengths to measure at, in tokens. When unset, the calibration rows''
                      median.'
                  durationSeconds:
                    type: integer
                    maximum: 600
                    minimum: 1
                    description: About how long each model is timed at each batch size and length. When unset, under
                      two seconds.
                  warmupRuns:
                    type: integer
                    maximum: 1000
                    minimum: 0
                    description: 'How many times each model runs before it is timed. Default: 1.'
                  showRows:
                    type: boolean
                    description: 'Whether the report of a failed gate shows the rows that changed most, as text
                      or thumbnails. A detector''s report shows them when it passes, too. Default: true.'
                description: What the build's report measures.
              warboy:
                type: object
                properties:
                  processingElements:
                    type: integer
                    maximum: 2
                    minimum: 1
                    description: 'Whether the model is compiled for one processing element or for both, fused. Default:
                      2.'
                  batchSize:
                    type: integer
                    maximum: 256
                    minimum: 1
                    description: 'The fixed batch size that the model is compiled for. Default: 1.'
                  calibrator:
                    enum:
                    - Furiosa
                    - QuantFleet
                    type: string
                    description: Whose calibrator measures the ranges that furiosa-quantizer gets. When unset, Furiosa's
                      for a calibration.method that it has, and QuantFleet's for Auto and MovingAverage.
                  uint8Input:
                    type: boolean
                    description: 'Whether the device takes images as 8-bit pixels rather than floats. An image classifier''s
                      normalization moves into the model. Default: false.'
                  uint8PixelOutputs:
                    type: boolean
                    description: 'For models whose outputs are images with values from 0 to 1: whether the device
                      returns them as 8-bit pixels rather than floats. Default: false.'
                  pixelOutputs:
                    type: array
                    items:
                      type: string
                      minLength: 1
                      maxLength: 1024
                    minItems: 1
                    maxItems: 64
                    description: The same for only these outputs, by name.
                  cutAt:
                    type: array
                    items:
                      type: string
                      minLength: 1
                      maxLength: 1024
                    maxItems: 256
                    description: The tensors at which the graph leaves the NPU. What follows them runs in float
                      on the host's CPU. When unset, the cut comes before box decoding, a last join, and what the
                      NPU cannot compute. An empty list keeps the whole graph on the NPU.
                x-kubernetes-validations:
                - rule: '!has(self.pixelOutputs) || !has(self.uint8PixelOutputs) || !self.uint8PixelOutputs'
                  message: names some outputs, and uint8PixelOutputs means all; remove one of them
                  fieldPath: .pixelOutputs
                description: Options of the Warboy target.
              rngd:
                type: object
                properties:
                  tensorParallelSize:
                    type: integer
                    maximum: 64
                    minimum: 1
                    description: How many processing elements share the model. One RNGD has 8, so 32 takes four
                      devices. When unset, what Furiosa's tools choose. Most model sizes have kernels for that value
                      alone.
                  maxModelLength:
                    type: integer
                    maximum: 1048576
                    minimum: 128
                    description: The most tokens of a prompt and its answer together. When unset, the model's own
                      limit, or that of Furiosa's kernels if it is lower.
                  allowNearestEntry:
                    type: boolean
                    description: 'Whether to build a size that Furiosa does not list, with the settings of the nearest
                      one that it does. Such kernels may be slow, or may not compile. Default: false.'
                  optimizationLevel:
                    enum:
                    - O0
                    - O1
                    - O2
                    - O3
                    type: string
                    description: 'How many of Furiosa''s batch and context sizes get a kernel of their own: from
                      O0, the fewest that can serve, to O3, all. Fewer compile sooner and serve more slowly. Furiosa
                      publishes only O3. Default: O3.'
                  precision:
                    enum:
                    - FP8
                    - BF16
                    type: string
                    description: 'BF16 leaves a Llama''s weights in bfloat16: it loses next to nothing, and takes
                      twice the memory. Default: FP8.'
                  kernels:
                    type: object
                    properties:
                      uri:
                        type: string
                        minLength: 1
                        maxLength: 2048
                        description: 'Where to read from: hf://, s3://, gs://, az://, oci://, https://, pvc://,
                          configmap:// or MLflow''s models:/.'
                      secretRef:
                        type: object
                        properties:
                          name:
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            description: The name of a Secret in the resource's namespace.
                        required:
                        - name
                        description: A Secret with the source's credentials.
                      sha256:
                        type: string
                        maxLength: 64
                        pattern: ^[0-9a-f]{64}$
                        description: The checksum that a single file or archive must have.
                      useMetadataServer:
                        type: boolean
                        description: 'For s3://, gs:// and az://: without other credentials, ask the cloud''s metadata
                          server for an identity (GKE Workload Identity, a node''s role) instead of reading anonymously.
                          Default: false.'
                      plainHttp:
                        type: boolean
                        description: 'For oci://: the registry has no TLS. Default: false.'
                    required:
                    - uri
                    x-kubernetes-validations:
                    - rule: self.uri.matches('^((hf|s3|gs|az|oci|http|https|pvc|configmap)://.|models:/[^/])')
                      message: must start with one of hf://, s3://, gs://, az://, oci://, http://, https://, pvc://,
                        configmap://, models:/; local paths work only with `quantfleet build` and `quantfleet run`
                      fieldPath: .uri
                    - rule: '!self.uri.matches(''^(pvc|configmap)://'') || self.uri.matches(''^(pvc|configmap)://([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?)(/|$)'')'
                      message: must name a claim or a ConfigMap in lower case, as in pvc://NAME/PATH
                      fieldPath: .uri
                    - rule: '!has(self.useMetadataServer) || !self.useMetadataServer || self.uri.matches(''^(s3|gs|az)://'')'
                      message: applies only to s3://, gs:// and az://
                      fieldPath: .useMetadataServer
                    - rule: '!has(self.plainHttp) || !self.plainHttp || self.uri.startsWith(''oci://'')'
                      message: applies only to oci://
                      fieldPath: .plainHttp
                    description: A bundle (.fxb) for the model's architecture. When unset, the build takes the one
                      that Furiosa publishes if it fits, and otherwise compiles one.
                  asPublished:
                    type: boolean
                    description: 'Serves one of Furiosa''s repositories, or a copy of it, unchanged and with its
                      own kernels. Nothing scores the model: it has no gate, and its status, report and signature
                      say so. Default: false.'
                x-kubernetes-validations:
                - rule: '!has(self.asPublished) || !self.asPublished || !(has(self.precision) || has(self.optimizationLevel)
                    || has(self.allowNearestEntry))'
                  message: converts and compiles nothing; remove precision, optimizationLevel, allowNearestEntry
                  fieldPath: .asPublished
                description: Options of the RNGD target.
              artifact:
                type: object
                properties:
                  uri:
                    type: string
                    maxLength: 2048
                    pattern: ^(oci://)?[^/@\s]+/[^@\s]+@sha256:[0-9a-f]{64}$
                    description: 'The artifact, by digest: oci://REGISTRY/REPOSITORY@sha256:DIGEST.'
                  secretRef:
                    type: object
                    properties:
                      name:
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        description: The name of a Secret in the resource's namespace.
                    required:
                    - name
                    description: A Secret of type kubernetes.io/dockerconfigjson with the registry's credentials.
                  plainHttp:
                    type: boolean
                    description: 'Whether the registry speaks HTTP without TLS. Default: false.'
                  allowUnscored:
                    type: boolean
                    description: 'Whether to take an artifact of `rngd.asPublished`, which has passed no gate. Default:
                      false.'
                required:
                - uri
                description: Serves what another cluster built, in place of the build sections.
              jobs:
                type: object
                properties:
                  nodeSelector:
                    type: object
                    additionalProperties:
                      type: string
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                    maxProperties: 64
                    description: Labels that a node must have.
                  tolerations:
                    type: array
                    items:
                      type: object
                      properties:
                        key:
                          type: string
                          maxLength: 317
                          description: The taint's key. Empty, with the operator Exists, matches every taint.
                        operator:
                          enum:
                          - Equal
                          - Exists
                          type: string
                          description: 'Whether the taint must have `value`, or any value. Default: Equal.'
                        value:
                          type: string
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                          description: The taint's value.
                        effect:
                          enum:
                          - ''
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                          description: The taint's effect. Empty matches every effect.
                        tolerationSeconds:
                          type: integer
                          minimum: 0
                          description: How long the pod stays on a node after a NoExecute taint appears. By default
                            for ever.
                    maxItems: 64
                    description: The taints that the pods put up with.
                  affinity:
                    type: object
                    properties:
                      nodeAffinity:
                        type: object
                        properties:
                          requiredDuringSchedulingIgnoredDuringExecution:
                            type: object
                            properties:
                              nodeSelectorTerms:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    matchExpressions:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          key:
                                            type: string
                                            minLength: 1
                                            maxLength: 317
                                            description: The node's label, or `metadata.name` under matchFields.
                                          operator:
                                            enum:
                                            - In
                                            - NotIn
                                            - Exists
                                            - DoesNotExist
                                            - Gt
                                            - Lt
                                            type: string
                                            description: How the label is compared with `values`.
                                          values:
                                            type: array
                                            items:
                                              type: string
                                              maxLength: 253
                                            maxItems: 5000
                                            description: What the label is compared with.
                                        required:
                                        - key
                                        - operator
                                      maxItems: 64
                                      description: Requirements on the node's labels, all of which must hold.
                                    matchFields:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          key:
                                            type: string
                                            minLength: 1
                                            maxLength: 317
                                            description: The node's label, or `metadata.name` under matchFields.
                                          operator:
                                            enum:
                                            - In
                                            - NotIn
                                            - Exists
                                            - DoesNotExist
                                            - Gt
                                            - Lt
                                            type: string
                                            description: How the label is compared with `values`.
                                          values:
                                            type: array
                                            items:
                                              type: string
                                              maxLength: 253
                                            maxItems: 5000
                                            description: What the label is compared with.
                                        required:
                                        - key
                                        - operator
                                      maxItems: 64
                                      description: Requirements on the node's name, all of which must hold.
                                minItems: 1
                                maxItems: 1000
                                description: A node must match one of these.
                            required:
                            - nodeSelectorTerms
                            description: The nodes that the pod may run on.
                          preferredDuringSchedulingIgnoredDuringExecution:
                            type: array
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            maxItems: 64
                            description: The nodes that the scheduler prefers, as in a Pod.
                        description: Which nodes the pod needs or prefers.
                      podAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: Which pods to run beside, as in a Pod.
                      podAntiAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: Which pods to keep away from, as in a Pod.
                    description: Which nodes and pods to run near or away from.
                  priorityClassName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    description: The pods' PriorityClass. Serving pods on NPUs have the chart's by default.
                  resources:
                    type: object
                    properties:
                      requests:
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$
                          minimum: 0
                          maxLength: 32
                        maxProperties: 32
                        description: What the scheduler sets aside for the container, by resource name.
                      limits:
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$
                          minimum: 0
                          maxLength: 32
                        maxProperties: 32
                        description: The most that the container may use, by resource name.
                    x-kubernetes-validations:
                    - rule: '!has(self.requests) || ![''furiosa.ai/warboy-1core.8gb'', ''furiosa.ai/warboy'', ''furiosa.ai/warboy-2core.16gb'',
                        ''beta.furiosa.ai/npu'', ''furiosa.ai/rngd'', ''furiosa.ai/rngd-1core.6gb'', ''furiosa.ai/rngd-2core.12gb'',
                        ''furiosa.ai/rngd-4core.24gb''].exists(npu, npu in self.requests)'
                      message: 'must not name an NPU: serving.devices asks for those, and no Job needs one'
                      fieldPath: .requests
                    - rule: '!has(self.limits) || ![''furiosa.ai/warboy-1core.8gb'', ''furiosa.ai/warboy'', ''furiosa.ai/warboy-2core.16gb'',
                        ''beta.furiosa.ai/npu'', ''furiosa.ai/rngd'', ''furiosa.ai/rngd-1core.6gb'', ''furiosa.ai/rngd-2core.12gb'',
                        ''furiosa.ai/rngd-4core.24gb''].exists(npu, npu in self.limits)'
                      message: 'must not name an NPU: serving.devices asks for those, and no Job needs one'
                      fieldPath: .limits
                    description: CPU, memory and storage. Each entry replaces the default for that resource.
                  scratch:
                    type: object
                    properties:
                      size:
                        x-kubernetes-int-or-string: true
                        pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$
                        minimum: 0
                        maxLength: 32
                        description: How large each pod's volume is.
                      storageClassName:
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        description: Where the volume comes from. By default the cluster's default class.
                    required:
                    - size
                    description: A volume that is made and deleted with each pod, for models too large for the node's
                      own disk.
                  volumes:
                    type: array
                    items:
                      type: object
                      properties:
                        mountPath:
                          type: string
                          maxLength: 256
                          pattern: ^(/\.?[-A-Za-z0-9_][-.A-Za-z0-9_]*)+$
                          description: The folder at which the files appear, read-only.
                        configMapName:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          description: A ConfigMap in the resource's namespace.
                        secretName:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          description: A Secret in the resource's namespace.
                        claimName:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          description: A PersistentVolumeClaim in the resource's namespace, which every pod's node
                            must be able to mount.
                      required:
                      - mountPath
                      x-kubernetes-validations:
                      - rule: '[has(self.configMapName), has(self.secretName), has(self.claimName)].exists_one(set,
                          set)'
                        message: needs exactly one of configMapName, secretName and claimName
                        fieldPath: .mountPath
                      - rule: '!self.mountPath.matches(''^((/app|/dev|/mnt/quantfleet|/opt/venv|/proc|/run/quantfleet|/sys|/tmp|/usr/local/bin|/var/cache/quantfleet|/var/lib/quantfleet|/var/run/quantfleet)(/|$)|(/mnt|/opt|/run|/usr|/usr/local|/var|/var/cache|/var/lib|/var/run)$)'')'
                        message: must be neither in nor above /app, /dev, /mnt/quantfleet, /opt/venv, /proc, /run/quantfleet,
                          /sys, /tmp, /usr/local/bin, /var/cache/quantfleet, /var/lib/quantfleet, /var/run/quantfleet;
                          use a folder such as /mnt/NAME
                        fieldPath: .mountPath
                    maxItems: 16
                    description: Your own files, such as a proxy's certificate. The signing Job gets none, and furiosa-llm
                      no Secret.
                  env:
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          type: string
                          maxLength: 253
                          pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                          description: The variable's name. One that QuantFleet sets itself keeps QuantFleet's value.
                        value:
                          type: string
                          maxLength: 32768
                          description: The variable's value.
                        valueFrom:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          description: Where the value comes from, as in a Pod.
                      required:
                      - name
                      x-kubernetes-validations:
                      - rule: '!has(self.value) || !has(self.valueFrom)'
                        message: cannot be set together with value
                        fieldPath: .valueFrom
                    maxItems: 128
                    description: More environment variables.
                  labels:
                    type: object
                    additionalProperties:
                      type: string
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                    maxProperties: 64
                    description: More labels for the pods, and for their Jobs. Those that QuantFleet or Kubernetes
                      select pods by are left out.
                  annotations:
                    type: object
                    additionalProperties:
                      type: string
                      maxLength: 16384
                    maxProperties: 64
                    description: More annotations for the pods.
                  imagePullSecrets:
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          description: The name of a Secret in the resource's namespace.
                      required:
                      - name
                    maxItems: 16
                    description: Secrets to pull images with, besides the chart's.
                  serviceAccountName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    description: The pods' ServiceAccount, such as one with a cloud identity. Its API token is not
                      mounted.
                  activeDeadlineSeconds:
                    type: integer
                    maximum: 2592000
                    minimum: 1
                    description: 'How long each Job may take, including the time that its pod waits to start. For
                      RNGD, whose kernels compile slowly, two days unless set. Default: 21600.'
                  backoffLimit:
                    type: integer
                    maximum: 10000
                    minimum: 0
                    description: 'How often a build is retried after a transient error, such as an eviction or an
                      unreachable source. The pause doubles from 10 seconds to 15 minutes. Bad input is never retried.
                      Default: 30.'
                  ttlSecondsAfterFinished:
                    type: integer
                    maximum: 2592000
                    minimum: 60
                    description: 'How long a finished Job and its logs are kept. Its result is kept apart, so it
                      does not run again. Default: 86400.'
                x-kubernetes-validations:
                - rule: '!has(self.volumes) || self.volumes.all(a, self.volumes.exists_one(b, (b.mountPath + ''/'').startsWith(a.mountPath
                    + ''/'')))'
                  message: each mountPath must differ from the others, and lie in none of them
                  fieldPath: .volumes
                description: Where and how the build's Jobs run. A change here rebuilds nothing.
              serving:
                type: object
                properties:
                  nodeSelector:
                    type: object
                    additionalProperties:
                      type: string
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                    maxProperties: 64
                    description: Labels that a node must have.
                  tolerations:
                    type: array
                    items:
                      type: object
                      properties:
                        key:
                          type: string
                          maxLength: 317
                          description: The taint's key. Empty, with the operator Exists, matches every taint.
                        operator:
                          enum:
                          - Equal
                          - Exists
                          type: string
                          description: 'Whether the taint must have `value`, or any value. Default: Equal.'
                        value:
                          type: string
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                          description: The taint's value.
                        effect:
                          enum:
                          - ''
                          - NoSchedule
                          - PreferNoSchedule
                          - NoExecute
                          type: string
                          description: The taint's effect. Empty matches every effect.
                        tolerationSeconds:
                          type: integer
                          minimum: 0
                          description: How long the pod stays on a node after a NoExecute taint appears. By default
                            for ever.
                    maxItems: 64
                    description: The taints that the pods put up with.
                  affinity:
                    type: object
                    properties:
                      nodeAffinity:
                        type: object
                        properties:
                          requiredDuringSchedulingIgnoredDuringExecution:
                            type: object
                            properties:
                              nodeSelectorTerms:
                                type: array
                                items:
                                  type: object
                                  properties:
                                    matchExpressions:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          key:
                                            type: string
                                            minLength: 1
                                            maxLength: 317
                                            description: The node's label, or `metadata.name` under matchFields.
                                          operator:
                                            enum:
                                            - In
                                            - NotIn
                                            - Exists
                                            - DoesNotExist
                                            - Gt
                                            - Lt
                                            type: string
                                            description: How the label is compared with `values`.
                                          values:
                                            type: array
                                            items:
                                              type: string
                                              maxLength: 253
                                            maxItems: 5000
                                            description: What the label is compared with.
                                        required:
                                        - key
                                        - operator
                                      maxItems: 64
                                      description: Requirements on the node's labels, all of which must hold.
                                    matchFields:
                                      type: array
                                      items:
                                        type: object
                                        properties:
                                          key:
                                            type: string
                                            minLength: 1
                                            maxLength: 317
                                            description: The node's label, or `metadata.name` under matchFields.
                                          operator:
                                            enum:
                                            - In
                                            - NotIn
                                            - Exists
                                            - DoesNotExist
                                            - Gt
                                            - Lt
                                            type: string
                                            description: How the label is compared with `values`.
                                          values:
                                            type: array
                                            items:
                                              type: string
                                              maxLength: 253
                                            maxItems: 5000
                                            description: What the label is compared with.
                                        required:
                                        - key
                                        - operator
                                      maxItems: 64
                                      description: Requirements on the node's name, all of which must hold.
                                minItems: 1
                                maxItems: 1000
                                description: A node must match one of these.
                            required:
                            - nodeSelectorTerms
                            description: The nodes that the pod may run on.
                          preferredDuringSchedulingIgnoredDuringExecution:
                            type: array
                            items:
                              type: object
                              x-kubernetes-preserve-unknown-fields: true
                            maxItems: 64
                            description: The nodes that the scheduler prefers, as in a Pod.
                        description: Which nodes the pod needs or prefers.
                      podAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: Which pods to run beside, as in a Pod.
                      podAntiAffinity:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: Which pods to keep away from, as in a Pod.
                    description: Which nodes and pods to run near or away from.
                  priorityClassName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    description: The pods' PriorityClass. Serving pods on NPUs have the chart's by default.
                  resources:
                    type: object
                    properties:
                      requests:
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$
                          minimum: 0
                          maxLength: 32
                        maxProperties: 32
                        description: What the scheduler sets aside for the container, by resource name.
                      limits:
                        type: object
                        additionalProperties:
                          x-kubernetes-int-or-string: true
                          pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$
                          minimum: 0
                          maxLength: 32
                        maxProperties: 32
                        description: The most that the container may use, by resource name.
                    x-kubernetes-validations:
                    - rule: '!has(self.requests) || ![''furiosa.ai/warboy-1core.8gb'', ''furiosa.ai/warboy'', ''furiosa.ai/warboy-2core.16gb'',
                        ''beta.furiosa.ai/npu'', ''furiosa.ai/rngd'', ''furiosa.ai/rngd-1core.6gb'', ''furiosa.ai/rngd-2core.12gb'',
                        ''furiosa.ai/rngd-4core.24gb''].exists(npu, npu in self.requests)'
                      message: 'must not name an NPU: serving.devices asks for those, and no Job needs one'
                      fieldPath: .requests
                    - rule: '!has(self.limits) || ![''furiosa.ai/warboy-1core.8gb'', ''furiosa.ai/warboy'', ''furiosa.ai/warboy-2core.16gb'',
                        ''beta.furiosa.ai/npu'', ''furiosa.ai/rngd'', ''furiosa.ai/rngd-1core.6gb'', ''furiosa.ai/rngd-2core.12gb'',
                        ''furiosa.ai/rngd-4core.24gb''].exists(npu, npu in self.limits)'
                      message: 'must not name an NPU: serving.devices asks for those, and no Job needs one'
                      fieldPath: .limits
                    description: CPU, memory and storage. Each entry replaces the default for that resource.
                  scratch:
                    type: object
                    properties:
                      size:
                        x-kubernetes-int-or-string: true
                        pattern: ^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$
                        minimum: 0
                        maxLength: 32
                        description: How large each pod's volume is.
                      storageClassName:
                        type: string
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        description: Where the volume comes from. By default the cluster's default class.
                    required:
                    - size
                    description: A volume that is made and deleted with each pod, for models too large for the node's
                      own disk.
                  volumes:
                    type: array
                    items:
                      type: object
                      properties:
                        mountPath:
                          type: string
                          maxLength: 256
                          pattern: ^(/\.?[-A-Za-z0-9_][-.A-Za-z0-9_]*)+$
                          description: The folder at which the files appear, read-only.
                        configMapName:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          description: A ConfigMap in the resource's namespace.
                        secretName:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          description: A Secret in the resource's namespace.
                        claimName:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          description: A PersistentVolumeClaim in the resource's namespace, which every pod's node
                            must be able to mount.
                      required:
                      - mountPath
                      x-kubernetes-validations:
                      - rule: '[has(self.configMapName), has(self.secretName), has(self.claimName)].exists_one(set,
                          set)'
                        message: needs exactly one of configMapName, secretName and claimName
                        fieldPath: .mountPath
                      - rule: '!self.mountPath.matches(''^((/app|/dev|/mnt/quantfleet|/opt/venv|/proc|/run/quantfleet|/sys|/tmp|/usr/local/bin|/var/cache/quantfleet|/var/lib/quantfleet|/var/run/quantfleet)(/|$)|(/mnt|/opt|/run|/usr|/usr/local|/var|/var/cache|/var/lib|/var/run)$)'')'
                        message: must be neither in nor above /app, /dev, /mnt/quantfleet, /opt/venv, /proc, /run/quantfleet,
                          /sys, /tmp, /usr/local/bin, /var/cache/quantfleet, /var/lib/quantfleet, /var/run/quantfleet;
                          use a folder such as /mnt/NAME
                        fieldPath: .mountPath
                    maxItems: 16
                    description: Your own files, such as a proxy's certificate. The signing Job gets none, and furiosa-llm
                      no Secret.
                  env:
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          type: string
                          maxLength: 253
                          pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                          description: The variable's name. One that QuantFleet sets itself keeps QuantFleet's value.
                        value:
                          type: string
                          maxLength: 32768
                          description: The variable's value.
                        valueFrom:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          description: Where the value comes from, as in a Pod.
                      required:
                      - name
                      x-kubernetes-validations:
                      - rule: '!has(self.value) || !has(self.valueFrom)'
                        message: cannot be set together with value
                        fieldPath: .valueFrom
                    maxItems: 128
                    description: More environment variables.
                  labels:
                    type: object
                    additionalProperties:
                      type: string
                      maxLength: 63
                      pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                    maxProperties: 64
                    description: More labels for the pods, and for their Jobs. Those that QuantFleet or Kubernetes
                      select pods by are left out.
                  annotations:
                    type: object
                    additionalProperties:
                      type: string
                      maxLength: 16384
                    maxProperties: 64
                    description: More annotations for the pods.
                  imagePullSecrets:
                    type: array
                    items:
                      type: object
                      properties:
                        name:
                          type: string
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          description: The name of a Secret in the resource's namespace.
                      required:
                      - name
                    maxItems: 16
                    description: Secrets to pull images with, besides the chart's.
                  serviceAccountName:
                    type: string
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    description: The pods' ServiceAccount, such as one with a cloud identity. Its API token is not
                      mounted.
                  replicas:
                    type: integer
                    maximum: 10000
                    minimum: 0
                    description: 'How many pods serve the model. Placement EveryNode ignores it. Default: 1.'
                    default: 1
                  placement:
                    enum:
                    - Replicas
                    - EveryNode
                    type: string
                    description: 'Replicas spreads `replicas` pods over nodes and zones. EveryNode keeps one on
                      each eligible node. Default: Replicas.'
                  devices:
                    type: object
                    properties:
                      perReplica:
                        type: integer
                        maximum: 64
                        minimum: 1
                        description: How many NPUs each pod gets. By default one, or as many RNGDs as the tensor-parallel
                          size takes. A multiple of that runs several copies of a language model in one pod.
                      resourceName:
                        type: string
                        maxLength: 317
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[A-Za-z0-9][-A-Za-z0-9_.]*$
                        description: The extended resource to request. By default the one that the matching nodes
                          advertise.
                      deviceClassName:
                        type: string
                        description: Claims the NPUs from this DeviceClass, in place of a device plugin's resource.
                          It needs Kubernetes 1.34 and Furiosa's DRA driver.
                        enum:
                        - npu.furiosa.ai
                      groupId:
                        type: integer
                        maximum: 2147483647
                        minimum: 0
                        description: 'The group that may open the device''s files: `furiosa`, on the nodes. By default
                          the chart''s.'
                    x-kubernetes-validations:
                    - rule: '!has(self.deviceClassName) || !has(self.resourceName)'
                      message: cannot be set together with resourceName; remove one of them
                      fieldPath: .deviceClassName
                    description: The NPUs of each pod.
                  topologySpreadConstraints:
                    type: array
                    items:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    maxItems: 16
                    description: Replaces the default spreading. One with no labelSelector counts the pods of its
                      own revision.
                  service:
                    type: object
                    properties:
                      type:
                        enum:
                        - ClusterIP
                        - NodePort
                        - LoadBalancer
                        type: string
                        description: 'How the Service is exposed. Default: ClusterIP.'
                      port:
                        type: integer
                        maximum: 65535
                        minimum: 1
                        description: 'The Service''s port for REST. Default: 8080.'
                      grpcPort:
                        type: integer
                        maximum: 65535
                        minimum: 1
                        description: 'The Service''s port for gRPC. Default: 8081.'
                      labels:
                        type: object
                        additionalProperties:
                          type: string
                          maxLength: 63
                          pattern: ^([A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?)?$
                        maxProperties: 64
                        description: More labels for the Service.
                      annotations:
                        type: object
                        additionalProperties:
                          type: string
                          maxLength: 16384
                        maxProperties: 64
                        description: Annotations for the Service, such as a load balancer's options.
                    x-kubernetes-validations:
                    - rule: '(has(self.port) ? self.port : 8080) != (has(self.grpcPort) ? self.grpcPort : 8081)'
                      message: must differ from port
                      fieldPath: .grpcPort
                    description: The Service in front of every revision.
                  route:
                    type: object
                    properties:
                      parentRefs:
                        type: array
                        items:
                          type: object
                          properties:
                            name:
                              type: string
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                              description: The Gateway's name.
                            namespace:
                              type: string
                              maxLength: 63
                              pattern: ^[a-z0-9]([-a-z0-9]*[a-z0-9])?$
                              description: Its namespace, if not the resource's. Its listener must then allow routes
                                from here.
                            sectionName:
                              type: string
                              maxLength: 253
                              pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                              description: One of its listeners. By default all that allow the route.
                          required:
                          - name
                        minItems: 1
                        maxItems: 32
                        description: The Gateways to attach to.
                      hostnames:
                        type: array
                        items:
                          type: string
                          maxLength: 253
                          pattern: ^(\*\.)?[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        maxItems: 16
                        description: The names that callers use. By default all that the listener takes.
                      grpcHostnames:
                        type: array
                        items:
                          type: string
                          maxLength: 253
                          pattern: ^(\*\.)?[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$
                        minItems: 1
                        maxItems: 16
                        description: Other names for gRPC, for a Gateway that refuses both kinds of route on one
                          name.
                    required:
                    - parentRefs
                    description: An HTTPRoute and a GRPCRoute on your Gateway, whose weights follow a rollout's
                      steps.
                  rollout:
                    type: object
                    properties:
                      approval:
                        enum:
                        - Automatic
                        - Manual
                        type: string
                        description: 'With Manual, a new revision runs as one pod behind the Service NAME-preview,
                          and takes no other traffic until `quantfleet approve`. A model''s first revision needs
                          none, and neither does a return to a kept one, unless it is a revert across an upgrade.
                          Default: Automatic.'
                      steps:
                        type: array
                        items:
                          type: integer
                          maximum: 100
                          minimum: 1
                        maxItems: 20
                        description: 'The percentages to pause at, between the one canary and all: of the replicas,
                          and with `route` of its requests too. By default 25 and 50.'
                      pauseSeconds:
                        type: integer
                        maximum: 604800
                        minimum: 0
                        description: 'How long the new revision is watched at the canary, at each step and at full
                          width. Default: 30.'
                      deadlineSeconds:
                        type: integer
                        maximum: 604800
                        minimum: 1
                        description: 'How long a rollout may go without one more ready replica, pauses aside, before
                          it is rolled back. For RNGD, an hour unless set. Default: 600.'
                      maxUnavailable:
                        x-kubernetes-int-or-string: true
                        pattern: ^([1-9][0-9]?|100)%$
                        minimum: 1
                        maxLength: 32
                        description: 'How many replicas may be stopped to make room, when no device is free. A count
                          or a percentage. Default: 1.'
                      maxSurge:
                        x-kubernetes-int-or-string: true
                        pattern: ^([1-9][0-9]?|100)%$
                        minimum: 1
                        maxLength: 32
                        description: 'How many new pods may be starting or waiting for a device at once. A count
                          or a percentage. Default: 25%.'
                      allowDowntime:
                        type: boolean
                        description: 'Whether the last ready replica may be stopped, when the new revision needs
                          its device. Default: false.'
                      analysis:
                        type: object
                        properties:
                          minRequests:
                            type: integer
                            maximum: 1000000000
                            minimum: 1
                            description: 'A revision that has had fewer requests is not judged by them, so a quiet
                              service rolls out. Default: 10.'
                          maxErrorIncreasePoints:
                            type: number
                            maximum: 100
                            minimum: 0
                            description: 'By how many percentage points the share of failed or shed requests may
                              exceed the old revision''s. Default: 1.0.'
                          maxInvalidIncreasePoints:
                            type: number
                            maximum: 100
                            minimum: 0
                            description: 'The same for requests refused as the caller''s fault, which rise when
                              a model''s inputs change. Default: 20.0.'
                          maxLatencyRatio:
                            type: number
                            maximum: 1000000
                            minimum: 1
                            description: 'How many times the old revision''s 90th percentile of latency the new
                              one''s may be. For RNGD, latency is the time between two tokens. Default: 2.0.'
                          maxAnswerShiftPoints:
                            type: number
                            maximum: 100
                            minimum: 0
                            description: How many percentage points of the live answers may move to other classes,
                              beyond the difference that the two revisions' gates saw. Unset, such a shift is only
                              a warning.
                        description: How much worse than the old revision the new one may do, by the pods' own metrics.
                    description: How a new revision replaces the old one.
                  disruptionBudget:
                    type: object
                    properties:
                      enabled:
                        type: boolean
                        description: 'Whether the replicas have a PodDisruptionBudget. With placement EveryNode
                          they never do. Default: true.'
                      maxUnavailable:
                        x-kubernetes-int-or-string: true
                        pattern: ^([1-9][0-9]?|100)%$
                        minimum: 1
                        maxLength: 32
                        description: 'How many replicas a drain may take at once. A count or a percentage. Default:
                          1.'
                      minAvailable:
                        type: integer
                        maximum: 10000
                        minimum: 0
                        description: 'How many ready replicas a drain must leave. With 1 it waits rather than take
                          the last one. Default: 0.'
                    description: How replicas are protected from drains.
                  revisionHistoryLimit:
                    type: integer
                    maximum: 100
                    minimum: 0
                    description: 'How many earlier revisions and artifacts are kept, for `quantfleet undo` or a
                      revert with no Job. Default: 5.'
                  nodeCache:
                    type: boolean
                    description: 'Whether pods use the node-local cache, if the chart has one. A restricted namespace
                      needs false. Default: true.'
                  selfCheck:
                    type: object
                    properties:
                      tolerance:
                        type: number
                        minimum: 0
                        exclusiveMaximum: true
                        description: 'How far each answer may be from the one recorded at build time, from 0 (equal)
                          to 1 (unrelated). Default: 0.1.'
                        maximum: 1
                      intervalSeconds:
                        type: integer
                        maximum: 86400
                        minimum: 1
                        description: 'How often a running pod repeats the check, so that a broken device is noticed
                          without traffic. Default: 30.'
                      timeoutSeconds:
                        type: integer
                        maximum: 3600
                        minimum: 1
                        description: 'How long one run of the model may take before the engine counts as hung and
                          the probes fail. Default: 60.'
                    description: What a new pod must reproduce on its own device before it takes traffic.
                  server:
                    type: object
                    properties:
                      tokenSecretRef:
                        type: object
                        properties:
                          name:
                            type: string
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            description: The name of a Secret in the resource's namespace.
                          allKeys:
                            type: boolean
                            description: 'Whether every key of the Secret is a caller''s name, and its value a valid
                              token. Keys can then be added and removed with no restart, which rotates a token with
                              no failed request. Default: false.'
                        required:
                        - name
                        description: A Secret whose `token` key callers must send as a bearer token. Health and
                          metrics need none.
                      tls:
                        type: object
                        properties:
                          secretRef:
                            type: object
                            properties:
                              name:
                                type: string
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                                description: The name of a Secret in the resource's namespace.
                            required:
                            - name
                            description: A Secret of type kubernetes.io/tls. A renewed certificate needs no restart.
                          allowPlaintext:
                            type: boolean
                            description: 'Whether the ports without TLS serve the model too, for callers that have
                              yet to move, or `route`. Default: false.'
                        required:
                        - secretRef
                        description: Serves REST on port 8443 and gRPC on 8444 with TLS, in place of the usual ports.
                          Not for RNGD.
                      accessLog:
                        type: boolean
                        description: 'Whether to log each request''s caller, route, status and duration. Not for
                          RNGD. Default: false.'
                      maxBatchSize:
                        type: integer
                        maximum: 1024
                        minimum: 1
                        description: 'The most rows that run together. A model compiled for one batch size uses
                          that size instead. For RNGD, the most requests that generate at once, which furiosa-llm
                          chooses unless this is set. Default: 16.'
                      maxPendingRequests:
                        type: integer
                        maximum: 100000
                        minimum: 1
                        description: 'How many requests a pod holds, waiting or running. Further ones get 429 or
                          RESOURCE_EXHAUSTED. Default: 256.'
                      requestTimeoutMilliseconds:
                        type: integer
                        maximum: 3600000
                        minimum: 1
                        description: 'How long a request may take from arrival to answer. It then gets 504 or DEADLINE_EXCEEDED.
                          For RNGD, ten minutes unless set, and also how long a stopping pod may take to finish
                          its streams. Default: 20000.'
                      maxRequestBytes:
                        type: integer
                        maximum: 1073741824
                        minimum: 1024
                        description: 'The largest request body or gRPC message, and the most that its tensors may
                          take once decoded. Default: 33554432.'
                      threads:
                        type: integer
                        maximum: 256
                        minimum: 1
                        description: CPU threads for one run of the model. By default the container's CPU limit,
                          up to 4.
                      workers:
                        type: integer
                        maximum: 256
                        minimum: 1
                        description: How many batches run at once. By default the CPU limit divided by `threads`,
                          or 4 for each NPU.
                      toolCallParser:
                        enum:
                        - hermes
                        - llama3_json
                        - qwen3_coder
                        - qwen3_xml
                        - openai
                        - gemma4
                        - solar_open
                        type: string
                        description: 'For RNGD: how the model writes tool calls. Requests with `tool_choice: auto`
                          need it.'
                      reasoningParser:
                        enum:
                        - qwen3
                        - deepseek_r1
                        - exaone4
                        - deepseek_v3
                        - gemma4
                        - solar_open
                        type: string
                        description: 'For RNGD: how the model marks its reasoning, which is then returned apart
                          from the answer.'
                      chatTemplateKwargs:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: 'For RNGD: arguments of the chat template, such as `enable_thinking: false`.
                          A request''s own win.'
                      pipelineParallelSize:
                        type: integer
                        maximum: 16
                        minimum: 1
                        description: 'For RNGD: into how many stages the layers are split, which leaves more memory
                          for long contexts. Each stage takes the devices of `rngd.tensorParallelSize`. Default:
                          1.'
                    description: The server's batching, limits and authentication.
                x-kubernetes-validations:
                - rule: '!has(self.volumes) || self.volumes.all(a, self.volumes.exists_one(b, (b.mountPath + ''/'').startsWith(a.mountPath
                    + ''/'')))'
                  message: each mountPath must differ from the others, and lie in none of them
                  fieldPath: .volumes
                description: Where and how the model is served. A change here rebuilds nothing.
                default: {}
              suspend:
                type: boolean
                description: 'Pauses builds and rollouts. What is serving keeps serving. Default: false.'
            required:
            - target
            x-kubernetes-validations:
            - rule: has(self.artifact) || has(self.model)
              message: is required, unless artifact is set
              fieldPath: .model
            - rule: has(self.artifact) || has(self.calibration) || self.target == 'RNGD'
              message: is required, unless artifact is set
              fieldPath: .calibration
            - rule: '!has(self.artifact) || !(has(self.model) || has(self.optimization) || has(self.calibration)
                || has(self.quantization) || has(self.gate) || has(self.report) || has(self.warboy) || has(self.rngd))'
              message: replaces the build sections; remove model, optimization, calibration, quantization, gate,
                report, warboy, rngd
              fieldPath: .artifact
            - rule: '!has(self.warboy) || self.target == ''Warboy'''
              message: 'applies only with target: Warboy'
              fieldPath: .warboy
            - rule: self.target != 'Warboy' || !has(self.quantization) || !has(self.quantization.approach) || self.quantization.approach
                in ['Auto', 'Static']
              message: Warboy runs only statically quantized models; set approach to Auto or Static
              fieldPath: .quantization
            - rule: self.target != 'CPU' || !has(self.serving) || !has(self.serving.devices)
              message: devices applies only to an NPU target
              fieldPath: .serving
            - rule: '!has(self.rngd) || self.target == ''RNGD'''
              message: 'applies only with target: RNGD'
              fieldPath: .rngd
            - rule: self.target != 'RNGD' || has(self.artifact) || has(self.calibration) || (has(self.gate) && has(self.gate.data))
                || (has(self.rngd) && has(self.rngd.asPublished) && self.rngd.asPublished)
              message: needs text to score the model on; set gate.data, or calibration.data
              fieldPath: .gate
            - rule: '!(has(self.rngd) && has(self.rngd.asPublished) && self.rngd.asPublished) || !(has(self.gate)
                || has(self.calibration))'
              message: asPublished scores nothing, so no limit could be checked; remove gate and calibration, or
                remove asPublished to have the model scored
              fieldPath: .rngd
            - rule: self.target != 'RNGD' || !(has(self.optimization) || has(self.quantization) || has(self.report))
              message: RNGD has one FP8 format for each family, and no ONNX graph; remove optimization, quantization,
                report
              fieldPath: .target
            - rule: self.target != 'RNGD' || !(has(self.model) && (has(self.model.task) || has(self.model.file)
                || has(self.model.output) || has(self.model.labels) || has(self.model.maxLength) || has(self.model.stride)
                || has(self.model.allowNoAnswer) || has(self.model.pooling) || has(self.model.normalize) || has(self.model.prompts)
                || has(self.model.image) || has(self.model.imagePreprocessing) || has(self.model.detection)))
              message: RNGD builds only language models that generate text, and asPublished leaves these to furiosa-llm;
                remove task, file, output, labels, maxLength, stride, allowNoAnswer, pooling, normalize, prompts,
                image, imagePreprocessing, detection
              fieldPath: .model
            - rule: self.target != 'RNGD' || !(has(self.model) && (has(self.model.trustRemoteCode) || has(self.model.allowPickle)))
              message: RNGD reads only safetensors and runs no model's code; remove trustRemoteCode, allowPickle
              fieldPath: .model
            - rule: self.target != 'RNGD' || !(has(self.calibration) && (has(self.calibration.method) || has(self.calibration.symmetric)
                || has(self.calibration.percentile)))
              message: an FP8 scale always comes from the largest value; remove method, symmetric, percentile
              fieldPath: .calibration
            - rule: self.target != 'RNGD' || !(has(self.gate) && (has(self.gate.metric) || has(self.gate.maxDropPoints)
                || has(self.gate.minAgreementPercent) || has(self.gate.minSamples) || has(self.gate.maxSamples)))
              message: RNGD is gated on perplexity, KL divergence and top-1 agreement, over minTokens to maxTokens;
                remove metric, maxDropPoints, minAgreementPercent, minSamples, maxSamples
              fieldPath: .gate
            - rule: self.target != 'RNGD' || !(has(self.gate) && (has(self.gate.minScore) || has(self.gate.maxClassDropPoints)
                || has(self.gate.slices) || has(self.gate.minNeighborsPercent)))
              message: a language model has no score in percent, and maxPerplexity is its floor; remove minScore,
                maxClassDropPoints, slices, minNeighborsPercent
              fieldPath: .gate
            - rule: self.target == 'RNGD' || !(has(self.gate) && (has(self.gate.maxPerplexityIncreasePercent) ||
                has(self.gate.maxKLDivergence) || has(self.gate.minTop1AgreementPercent) || has(self.gate.maxPerplexity)
                || has(self.gate.minTokens) || has(self.gate.maxTokens) || has(self.gate.sequenceLength) || has(self.gate.original)))
              message: only RNGD is gated as a language model; remove maxPerplexityIncreasePercent, maxKLDivergence,
                minTop1AgreementPercent, maxPerplexity, minTokens, maxTokens, sequenceLength, original
              fieldPath: .gate
            - rule: self.target != 'RNGD' || !(has(self.serving) && has(self.serving.server) && (has(self.serving.server.threads)
                || has(self.serving.server.workers)))
              message: furiosa-llm schedules its own work; remove threads, workers
              fieldPath: .serving.server
            - rule: self.target != 'RNGD' || !(has(self.serving) && has(self.serving.server) && (has(self.serving.server.tls)
                || has(self.serving.server.accessLog)))
              message: a language model's server has neither; a Gateway has both; remove tls, accessLog
              fieldPath: .serving.server
            - rule: self.target != 'RNGD' || !(has(self.serving) && has(self.serving.service) && (has(self.serving.service.grpcPort)))
              message: a language model is served over HTTP alone; remove grpcPort
              fieldPath: .serving.service
            - rule: self.target == 'RNGD' || !(has(self.serving) && has(self.serving.server) && (has(self.serving.server.toolCallParser)
                || has(self.serving.server.reasoningParser)))
              message: only RNGD serves language models; remove toolCallParser, reasoningParser
              fieldPath: .serving.server
            - rule: self.target == 'RNGD' || !(has(self.serving) && has(self.serving.server) && (has(self.serving.server.chatTemplateKwargs)
                || has(self.serving.server.pipelineParallelSize)))
              message: only RNGD has furiosa-llm's options; remove chatTemplateKwargs, pipelineParallelSize
              fieldPath: .serving.server
            - rule: self.target != 'RNGD' || !(has(self.calibration) && has(self.calibration.data) && (has(self.calibration.data.labelMap)
                || has(self.calibration.data.firstClassIndex) || has(self.calibration.data.ignoreLabels)))
              message: a language model's data has no labels; remove labelMap, firstClassIndex, ignoreLabels
              fieldPath: .calibration.data
            - rule: self.target != 'RNGD' || !(has(self.calibration) && has(self.calibration.data) && has(self.calibration.data.columns)
                && (has(self.calibration.data.columns.textPair) || has(self.calibration.data.columns.image) || has(self.calibration.data.columns.question)
                || has(self.calibration.data.columns.context) || has(self.calibration.data.columns.tokens) || has(self.calibration.data.columns.label)))
              message: RNGD reads the columns text, messages, or prompt and completion; remove textPair, image,
                question, context, tokens, label
              fieldPath: .calibration.data.columns
            - rule: self.target == 'RNGD' || !(has(self.calibration) && has(self.calibration.data) && has(self.calibration.data.columns)
                && (has(self.calibration.data.columns.messages) || has(self.calibration.data.columns.prompt) ||
                has(self.calibration.data.columns.completion)))
              message: only RNGD reads chats; remove messages, prompt, completion
              fieldPath: .calibration.data.columns
            - rule: self.target != 'RNGD' || !(has(self.gate) && has(self.gate.data) && (has(self.gate.data.labelMap)
                || has(self.gate.data.firstClassIndex) || has(self.gate.data.ignoreLabels)))
              message: a language model's data has no labels; remove labelMap, firstClassIndex, ignoreLabels
              fieldPath: .gate.data
            - rule: self.target != 'RNGD' || !(has(self.gate) && has(self.gate.data) && has(self.gate.data.columns)
                && (has(self.gate.data.columns.textPair) || has(self.gate.data.columns.image) || has(self.gate.data.columns.question)
                || has(self.gate.data.columns.context) || has(self.gate.data.columns.tokens) || has(self.gate.data.columns.label)))
              message: RNGD reads the columns text, messages, or prompt and completion; remove textPair, image,
                question, context, tokens, label
              fieldPath: .gate.data.columns
            - rule: self.target == 'RNGD' || !(has(self.gate) && has(self.gate.data) && has(self.gate.data.columns)
                && (has(self.gate.data.columns.messages) || has(self.gate.data.columns.prompt) || has(self.gate.data.columns.completion)))
              message: only RNGD reads chats; remove messages, prompt, completion
              fieldPath: .gate.data.columns
            description: What to build and where to serve it.
          status:
            type: object
            properties:
              observedGeneration:
                type: integer
                description: 'The generation that this status describes. Default: -1.'
                default: -1
              phase:
                enum:
                - Pending
                - Preparing
                - Calibrating
                - Quantizing
                - Importing
                - AwaitingApproval
                - Signing
                - RollingOut
                - Ready
                - Failed
                - Suspended
                type: string
                description: A one-word summary. Scripts should read the conditions.
              conditions:
                type: array
                items:
                  type: object
                  properties:
                    type:
                      type: string
                      description: Ready (this generation is serving), Available (something is), Reconciling or
                        Stalled.
                    status:
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                      description: Whether the condition holds.
                    reason:
                      type: string
                      description: Why, as one word.
                    message:
                      type: string
                      description: Why, as a sentence.
                    observedGeneration:
                      type: integer
                      description: The generation that the condition describes.
                    lastTransitionTime:
                      type: string
                      description: When the condition's status last changed.
                      format: date-time
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                description: Ready, Available, Reconciling and Stalled.
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              target:
                type: string
                description: The target, followed by "(Simulated)" where the NPU is.
              gate:
                type: object
                properties:
                  passed:
                    type: boolean
                    description: Whether the quantized model is accurate enough to serve.
                  metric:
                    type: string
                    description: What was scored. Without labels, agreement with the float model.
                  float:
                    type: number
                    description: 'The float model''s score: in percent, or a perplexity, where lower is better.'
                  quantized:
                    type: number
                    description: The quantized model's score, in the same unit.
                  samples:
                    type: integer
                    description: How many rows were scored.
                  scoredOn:
                    enum:
                    - Artifact
                    - Simulation
                    type: string
                    description: Whether the gate ran the artifact itself, or a simulation of the NPU.
                  tokens:
                    type: integer
                    description: 'For a language model: how many tokens were scored.'
                  klDivergence:
                    type: number
                    description: 'For a language model: the mean KL divergence from the original, in nats.'
                  top1AgreementPercent:
                    type: number
                    description: 'For a language model: how often its likeliest next token is the original''s.'
                required:
                - passed
                - metric
                - float
                - quantized
                - samples
                - scoredOn
                description: The latest verdict, which need not be of what is serving.
              unscored:
                type: object
                properties:
                  checked:
                    type: array
                    items:
                      type: string
                    description: What the build did check.
                  notChecked:
                    type: array
                    items:
                      type: string
                    description: What nobody checked.
                required:
                - checked
                - notChecked
                description: In place of `gate`, where the latest build is of `rngd.asPublished`.
              warnings:
                type: array
                items:
                  type: string
                description: The first few warnings of the latest verdict, such as that the model is worse than
                  the one that was serving; the report has them all. Then those about serving, such as pods that
                  have restarted.
              advice:
                type: string
                description: 'After a failed gate: the first thing to try. The report has more, as YAML to paste.'
              servingRevision:
                type: object
                properties:
                  name:
                    type: string
                    description: A hash of the artifact and the pod template.
                  artifact:
                    type: string
                    description: The artifact's digest.
                  readyReplicas:
                    type: integer
                    description: 'How many of this revision''s pods take traffic. Default: 0.'
                  gate:
                    type: object
                    properties:
                      passed:
                        type: boolean
                        description: Whether the quantized model is accurate enough to serve.
                      metric:
                        type: string
                        description: What was scored. Without labels, agreement with the float model.
                      float:
                        type: number
                        description: 'The float model''s score: in percent, or a perplexity, where lower is better.'
                      quantized:
                        type: number
                        description: The quantized model's score, in the same unit.
                      samples:
                        type: integer
                        description: How many rows were scored.
                      scoredOn:
                        enum:
                        - Artifact
                        - Simulation
                        type: string
                        description: Whether the gate ran the artifact itself, or a simulation of the NPU.
                      tokens:
                        type: integer
                        description: 'For a language model: how many tokens were scored.'
                      klDivergence:
                        type: number
                        description: 'For a language model: the mean KL divergence from the original, in nats.'
                      top1AgreementPercent:
                        type: number
                        description: 'For a language model: how often its likeliest next token is the original''s.'
                    required:
                    - passed
                    - metric
                    - float
                    - quantized
                    - samples
                    - scoredOn
                    description: The scores of this revision's artifact.
                  unscored:
                    type: boolean
                    description: True where it has passed no gate, because of `rngd.asPublished`.
                  routePercent:
                    type: integer
                    description: 'With `serving.route`: the share of its requests that this revision is given.'
                required:
                - name
                - artifact
                description: The last revision that rolled out completely.
              attemptedRevision:
                type: object
                properties:
                  name:
                    type: string
                    description: A hash of the artifact and the pod template.
                  artifact:
                    type: string
                    description: The artifact's digest.
                  readyReplicas:
                    type: integer
                    description: 'How many of this revision''s pods take traffic. Default: 0.'
                  gate:
                    type: object
                    properties:
                      passed:
                        type: boolean
                        description: Whether the quantized model is accurate enough to serve.
                      metric:
                        type: string
                        description: What was scored. Without labels, agreement with the float model.
                      float:
                        type: number
                        description: 'The float model''s score: in percent, or a perplexity, where lower is better.'
                      quantized:
                        type: number
                        description: The quantized model's score, in the same unit.
                      samples:
                        type: integer
                        description: How many rows were scored.
                      scoredOn:
                        enum:
                        - Artifact
                        - Simulation
                        type: string
                        description: Whether the gate ran the artifact itself, or a simulation of the NPU.
                      tokens:
                        type: integer
                        description: 'For a language model: how many tokens were scored.'
                      klDivergence:
                        type: number
                        description: 'For a language model: the mean KL divergence from the original, in nats.'
                      top1AgreementPercent:
                        type: number
                        description: 'For a language model: how often its likeliest next token is the original''s.'
                    required:
                    - passed
                    - metric
                    - float
                    - quantized
                    - samples
                    - scoredOn
                    description: The scores of this revision's artifact.
                  unscored:
                    type: boolean
                    description: True where it has passed no gate, because of `rngd.asPublished`.
                  routePercent:
                    type: integer
                    description: 'With `serving.route`: the share of its requests that this revision is given.'
                required:
                - name
                - artifact
                description: The revision that the spec asks for.
              history:
                type: array
                items:
                  type: object
                  properties:
                    revision:
                      type: string
                      description: The revision's name.
                    outcome:
                      enum:
                      - AwaitingApproval
                      - RollingOut
                      - Serving
                      - Replaced
                      - Undone
                      - RolledBack
                      - Cancelled
                      type: string
                      description: Where it stands, or how it ended.
                    message:
                      type: string
                      description: Why it ended.
                    artifact:
                      type: string
                      description: The artifact's digest.
                    source:
                      type: object
                      properties:
                        uri:
                          type: string
                          description: Without credentials or a query.
                        commit:
                          type: string
                          description: The commit, or else the sha256 digest, of what was read.
                      required:
                      - uri
                      description: The float model.
                    gate:
                      type: object
                      properties:
                        passed:
                          type: boolean
                          description: Whether the quantized model is accurate enough to serve.
                        metric:
                          type: string
                          description: What was scored. Without labels, agreement with the float model.
                        float:
                          type: number
                          description: 'The float model''s score: in percent, or a perplexity, where lower is better.'
                        quantized:
                          type: number
                          description: The quantized model's score, in the same unit.
                        samples:
                          type: integer
                          description: How many rows were scored.
                        scoredOn:
                          enum:
                          - Artifact
                          - Simulation
                          type: string
                          description: Whether the gate ran the artifact itself, or a simulation of the NPU.
                        tokens:
                          type: integer
                          description: 'For a language model: how many tokens were scored.'
                        klDivergence:
                          type: number
                          description: 'For a language model: the mean KL divergence from the original, in nats.'
                        top1AgreementPercent:
                          type: number
                          description: 'For a language model: how often its likeliest next token is the original''s.'
                      required:
                      - passed
                      - metric
                      - float
                      - quantized
                      - samples
                      - scoredOn
                      description: The artifact's scores.
                    startedAt:
                      type: string
                      description: When its first pod was asked for.
                    stableAt:
                      type: string
                      description: When it became the serving revision, if it did.
                    endedAt:
                      type: string
                      description: When another revision took over, or it was given up.
                    restarts:
                      type: integer
                      description: How often its containers restarted while it was the serving revision.
                    lastRestart:
                      type: string
                      description: When and why the last one did.
                    undoable:
                      type: boolean
                      description: 'Whether `quantfleet undo` can go to this revision. Default: false.'
                  required:
                  - revision
                  - outcome
                  - artifact
                  - startedAt
                  description: One try of a revision. A revision that comes back gets another.
                description: The latest revisions that were tried, newest first.
              report:
                type: string
                description: The digest of the artifact that holds the latest report, whether its gate passed or
                  not.
              keptDigests:
                type: array
                items:
                  type: string
                description: 'What the store must keep: the kept revisions'' artifacts, and what a build under way
                  reads.'
              replicas:
                type: integer
                description: 'How many serving pods exist. Default: 0.'
              readyReplicas:
                type: integer
                description: 'How many pods take traffic. Default: 0.'
              selector:
                type: string
                description: The label selector of the serving pods, for autoscalers.
              url:
                type: string
                description: The Service's address inside the cluster.
              previewUrl:
                type: string
                description: The address of a revision that awaits approval.
              store:
                type: object
                properties:
                  repository:
                    type: string
                    description: Where this namespace's artifacts are.
                  bundled:
                    type: boolean
                    description: Whether that is the chart's own store.
                required:
                - repository
                - bundled
                description: The registry that holds the artifacts and the report.
            description: What was built and what is serving.
            default:
              observedGeneration: -1
