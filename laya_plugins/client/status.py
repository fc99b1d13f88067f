"""Asking a server what it serves."""

import json
import os
import urllib.error
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from typing import Any

from laya_plugins.client.clients import Client
from shared_core.api import errors
from shared_core.api.settings import ENV_PREFIX
from shared_core.toolkit.wire import client_codec, open_inference

TIMEOUT_SECONDS = 10


def over_grpc(client: Client, models: Sequence[str]) -> list[dict[str, Any]]:
    """Return the status of these bundles, or of all. Triton's other models are left out."""
    index, statuses = f"/{open_inference.SERVICE}/RepositoryIndex", []
    for name in models or client_codec.parse_model_names(client._send(b"", None, index)):
        try:
            reply = client._send(client_codec.encode_status_request(name), None)
            statuses.append(client_codec.parse_status(reply))
        except (errors.InvalidInput, KeyError) as error:
            if models:
                raise errors.UnknownModel(
                    f"{name} is not a bundle of this release: {error}"
                ) from None
    return statuses


def over_http(url: str, models: Sequence[str]) -> list[dict[str, Any]]:
    """Return the status of these bundles, or of all. The API key comes from the environment."""
    request = urllib.request.Request(f"{url.rstrip('/')}/v1/status")
    if key := os.environ.get(f"{ENV_PREFIX}API_KEY", "").partition(" ")[0]:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    is_local = request.host.startswith(("127.", "localhost:", "[::1]"))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
    try:
        with opener.open(request, timeout=TIMEOUT_SECONDS) as reply:
            statuses = {status["name"]: status for status in json.load(reply)["models"]}
    except urllib.error.HTTPError as error:
        known = errors.from_text(error.read().decode(errors="replace").rstrip('"}'))
        raise known or errors.Unavailable(f"{url} answered {error.code}") from None
    except (OSError, ValueError, KeyError, HTTPException) as error:
        raise errors.Unavailable(
            f"{url} is not a server's HTTP address ({repr(error)[:200]}); for gRPC, give host:port"
        ) from None
    for name in set(models) - statuses.keys():
        raise errors.UnknownModel(f"no model {errors.show(name)}; {errors.suggest(name, statuses)}")
    return [statuses[name] for name in models or statuses]
