import json

from tritonclient.grpc import service_pb2

from shared_core.protocol import open_inference


def record_of(request: bytes) -> dict:
    return json.loads(service_pb2.ModelInferRequest.FromString(request).raw_input_contents[0][4:])


def response_of(*actions: str):
    response = service_pb2.ModelInferResponse()
    response.outputs.add(name="action", datatype="BYTES", shape=[len(actions), 1])
    response.raw_output_contents.append(open_inference.pack_strings(a.encode() for a in actions))
    return response
