"""Prints what the KServe SDK's two clients get, and ours in the same process, as JSON."""

import asyncio
import json
import sys

import kserve
import numpy as np

from laya_plugins import Client

url, address, key, record = sys.argv[1:]


def request():
    records = kserve.InferInput("records", [1, 1], "BYTES")
    records.set_data_from_numpy(np.array([[record.encode()]], object), binary_data=False)
    outputs = [kserve.protocol.infer_type.RequestedOutput("action")]
    return kserve.InferRequest("payments", [records], "order-7", request_outputs=outputs)


def answer(response):
    action = response.outputs[0].as_numpy().item()
    return response.id, action.decode() if isinstance(action, bytes) else action


async def main():
    rest = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2", timeout=60))
    bearer, metadata = {"Authorization": f"Bearer {key}"}, [("triton-grpc-protocol-api-key", key)]
    async with kserve.InferenceGRPCClient(address) as rpc:
        probes = [
            await rest.is_server_live(url),
            await rest.is_server_ready(url),
            await rest.is_model_ready(url, "payments"),
            await rpc.is_server_live(),
            await rpc.is_server_ready(),
            await rpc.is_model_ready("payments"),
        ]
        over_grpc = answer(await rpc.infer(request(), headers=metadata))
    over_rest = answer(await rest.infer(url, request(), "payments", bearer))
    with Client(address, "payments", api_key=key) as client:
        ours = client.decide(json.loads(record)).action
    print(json.dumps({"probes": probes, "rest": over_rest, "grpc": over_grpc, "ours": ours}))


asyncio.run(main())
