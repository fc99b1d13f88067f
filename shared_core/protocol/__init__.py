"""The wire: the Open Inference Protocol on gRPC, and `/v1/decide` on HTTP."""
