"""Completing Triton's HTTP replies, so that they are those of the other platforms."""

import json
import re

from laya_plugins.deploy.serve.triton_bundles import TritonBundles
from shared_core.toolkit.routes import Reply
from shared_core.toolkit.wire import open_inference

_MODEL = r"/v2/models/([^/]+)(?:/versions/\d+)?"
_MALFORMED = re.compile(rb"(?i:unable|failed) to parse|attempt to (access|get) ")
"""Triton calls a body that it cannot read a server error."""
_JSON = {"content-type": "application/json"}


async def complete(reply: Reply, path: str, bundles: TritonBundles | None) -> Reply:
    """Add what other clients expect. `bundles` is None if the caller may not see the schemas."""
    if not reply.body and (probe := re.fullmatch(rf"(?:/v2/health|{_MODEL})/(live|ready)", path)):
        # KServe's client reads a body here.
        body = ({"name": probe[1]} if probe[1] else {}) | {probe[2]: reply.status == 200}
        return Reply(json.dumps(body).encode(), reply.status, reply.headers | _JSON)
    if reply.status != 200:
        status = 400 if reply.status == 500 and _MALFORMED.search(reply.body) else reply.status
        return Reply(reply.body, status, reply.headers | (_JSON if reply.body else {}))
    if bundles and (model := re.fullmatch(_MODEL, path)) and model[1] in bundles.catalogue.names:
        schemas = {"properties": (await bundles.describe(model[1])).properties}
        return reply._replace(body=json.dumps(json.loads(reply.body) | schemas).encode())
    length = int(reply.headers.get(open_inference.JSON_LENGTH_HEADER, len(reply.body)))
    text = reply.body[:length]
    if path.endswith(("/infer", "/generate")) and (b"NaN" in text or b"Infinity" in text):
        text = json.dumps(json.loads(text, parse_constant=lambda _: None)).encode()
        if open_inference.JSON_LENGTH_HEADER in reply.headers:
            reply.headers[open_inference.JSON_LENGTH_HEADER] = str(len(text))
        return reply._replace(body=text + reply.body[length:])
    return reply
