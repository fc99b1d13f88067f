"""The wire protocols: the Open Inference Protocol on gRPC, and the `/v1` routes on HTTP."""
