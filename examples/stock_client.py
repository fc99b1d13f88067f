"""A client that needs only `tritonclient[grpc]`, not laya-plugins. It works with every platform.

Run: python stock_client.py 127.0.0.1:8001
"""

import json
import sys

import numpy as np
import tritonclient.grpc as triton

page = {
    "empty_server_form_handler": 0,
    "popup_window": 0,
    "https": 0,
    "request_from_other_domain": 0.5,
    "anchor_from_other_domain": 0,
    "is_popular": 1,
    "long_url": 0,
    "age_of_domain": 0,
    "ip_in_url": False,
}

records = triton.InferInput("records", [1, 1], "BYTES")
records.set_data_from_numpy(np.array([[json.dumps(page)]], dtype=object))
with triton.InferenceServerClient(sys.argv[1]) as client:
    result = client.infer("phishing", [records], outputs=[triton.InferRequestedOutput("details")])

decision = json.loads(result.as_numpy("details")[0, 0])
print(decision["action"], "because of", decision["rules"])
