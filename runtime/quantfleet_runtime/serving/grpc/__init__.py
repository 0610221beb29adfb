"""The gRPC API, on httpunk's HTTP/2.

grpcio's server buffers each message whole before Python learns its size, so no budget can bound it.
"""
