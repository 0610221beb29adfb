"""The server: one artifact behind the Open Inference Protocol, over REST and gRPC.

One event loop parses and answers. Preprocessing runs in a pool of threads and the model in the
batcher's workers, so neither can hold up a probe or a refusal.
"""
