"""`laya-plugins status`."""

import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from laya_plugins.cli import tables
from laya_plugins.cli.options import Json
from shared_core.api.errors import Unauthorized, Unavailable

_CACHE_COUNTS = ("entries", "hits", "misses", "similar_hits", "learned_hits", "examples")


def status(
    address: Annotated[
        str, typer.Argument(metavar="ADDRESS", help="The server's gRPC host:port, or its HTTP URL.")
    ],
    model: Annotated[
        list[str] | None, typer.Option(help="A bundle to show. Repeat it for more.  [default: all]")
    ] = None,
    tls_cert: Annotated[
        Path | None,
        typer.Option(
            exists=True, help="Use TLS for gRPC, and trust the certificates in this file."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what a server serves, and the state of each bundle.

    The answer is from one replica. The API key is read from LAYA_PLUGINS_API_KEY.
    """
    import grpc

    from laya_plugins import Client
    from laya_plugins.client import status as query

    is_http = address.startswith(("http://", "https://"))
    try:
        if is_http:
            found = query.over_http(address, model or ())
        else:
            tls = grpc.ssl_channel_credentials(tls_cert.read_bytes()) if tls_cert else False
            with Client(address, retries=1, tls=tls) as client:
                found = query.over_grpc(client, model or ())
    except Unauthorized:
        raise Unauthorized("the API key is absent or wrong; set LAYA_PLUGINS_API_KEY") from None
    except Unavailable as error:
        hint = "" if is_http else f"; if that is the HTTP port, write http://{address}"
        raise Unavailable(error.message + hint) from None
    if as_json:
        tables.show({"models": found}, True)
        return
    for number, bundle in enumerate(found):
        print(end="\n" * bool(number))
        tables.show(_rows(bundle), False)


def _rows(bundle: dict[str, Any]) -> dict[str, Any]:
    cache, rollout, refusal = bundle["cache"], bundle["rollout"], bundle["last_refused_reload"]
    counts = (
        f"{cache[key]:,} {key.replace('_', ' ')}"
        for key in _CACHE_COUNTS
        if cache.get(key) is not None
    )
    if rollout:
        rollout = (
            f"{rollout['version']}: {rollout['state']}, {rollout['share']:.0%} of traffic, "
            f"{rollout['disagreement']:.1%} disagreement in {rollout['compared']:,} compared"
            + (f"; {rollout['reason']}" if rollout["reason"] else "")
            + (f"; waiting for {rollout['waiting_for']}" if rollout.get("waiting_for") else "")
            + (f"; WARNING: {rollout['warning']}" if rollout.get("warning") else "")
        )
    return {key: bundle[key] for key in ("name", "version", "digest", "replica", "rung")} | {
        "digest": bundle["digest"][:16],
        **{f"rung {name}": textwrap.shorten(state, 150) for name, state in bundle["rungs"].items()},
        "cache": ", ".join([cache["mode"], *counts]),
        "redis": bundle.get("redis"),
        "rollout": rollout,
        "reloads": f"{bundle['reloads']} done, {bundle['refused_reloads']} refused",
        "last refused reload": refusal and f"{refusal['time']}: {refusal['error']}",
    }
