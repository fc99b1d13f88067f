"""Calling a served bundle over gRPC, on any platform."""

from laya_plugins.client.clients import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
