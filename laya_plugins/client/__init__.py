"""gRPC clients for a served bundle, on any platform."""

from laya_plugins.client.clients import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
