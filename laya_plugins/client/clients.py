"""The blocking and the asyncio gRPC client."""

import asyncio
import time
from collections.abc import Mapping
from typing import Any, Literal, Self

import grpc
import numpy as np

from laya_plugins.client.base import BATCH_OUTPUTS, INFER, SINGLE_OUTPUTS, BaseClient
from shared_core.api.decision import Decision, Decisions
from shared_core.api.explanation import Explanation
from shared_core.toolkit.wire import client_codec, forms

RETIRE_SECONDS = 60
_closing: set["asyncio.Task[None]"] = set()


def _no_decisions() -> Decisions:
    return Decisions([], np.empty((0, 0), np.float32))


class Client(BaseClient):
    """Calls a served bundle. Any number of threads may share one."""

    _grpc = grpc

    def decide(
        self,
        record: Mapping[str, Any] | Any,
        *,
        timeout: float | None = None,
        reasons: int = 0,
        request_id: str = "",
    ) -> Decision:
        """Decide one record on the server.

        Args:
            record: A mapping from feature names to values. If every feature is numeric, a 1-D array
                in manifest order also works.
            timeout: This call's deadline in seconds. It defaults to the client's.
            reasons: How many reasons to give each decision. The server needs `allow_explain`.
            request_id: Your own id for the call, which the server puts in its trace and its log.

        Returns:
            The decision.

        Raises:
            InvalidInput: The record does not fit the bundle's features, or exceeds a size limit.
            RuleConflict: The rules that match leave no action.
            Unauthorized: The API key is absent or wrong.
            UnknownModel: The server has no bundle of that name.
            Overloaded: The server's queue was still full on the last retry.
            Unavailable: The server could not be reached, or could not answer.
            DeadlineExceeded: The timeout passed.
        """
        return client_codec.parse_decision(
            self._send(
                self._decide_request(
                    forms.single(record), SINGLE_OUTPUTS, "raise", reasons, request_id
                ),
                timeout,
            )
        )

    def decide_many(
        self,
        records: Any,
        errors: Literal["raise", "keep"] = "raise",
        *,
        timeout: float | None = None,
        reasons: int = 0,
        request_id: str = "",
    ) -> Decisions:
        """Decide several records in one request.

        Args:
            records: Mappings, a DataFrame or a 2-D array.
            errors: With "raise", a record that is invalid or has no answer fails the call. With
                "keep", that record gets `action=None` and an `error`.
            timeout: This call's deadline in seconds. It defaults to the client's.
            reasons: How many reasons to give each decision. The server needs `allow_explain`.
            request_id: Your own id for the call, which the server puts in its trace and its log.

        Returns:
            One decision for each record, in order.

        Raises:
            LayaError: As for `decide`. An error about one record names its row.
        """
        request = self._decide_request(records, BATCH_OUTPUTS, errors, reasons, request_id)
        return (
            client_codec.parse_decisions(self._send(request, timeout))
            if request
            else _no_decisions()
        )

    def explain(
        self, record: Mapping[str, Any] | Any, *, timeout: float | None = None
    ) -> Explanation:
        """Ask the server why a record gets its action, and what would change it.

        Args:
            record: As for `decide`.
            timeout: This call's deadline in seconds. It defaults to the client's.

        Returns:
            The decision with its reasons. If the record has no answer, its `error` is set.

        Raises:
            InvalidInput: The server's `allow_explain` setting is off.
            LayaError: The call itself failed, as for `decide`.
        """
        return client_codec.parse_explanation(self._send(self._explain_request(record), timeout))

    def _send(self, request: Any, timeout: float | None, method: str = INFER) -> bytes:
        retry = self._retry_state(timeout)
        while True:
            try:
                return self._call(request, retry, method)  # type: ignore[no-any-return]
            except grpc.RpcError as rpc_error:
                time.sleep(
                    retry.backoff_after(client_codec.error_from_rpc(rpc_error, retry.address))
                )

    def close(self) -> None:
        """Close the connections. A later call opens them again."""
        self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient):
    """Calls a served bundle from asyncio code. Its methods are those of `Client`, awaited."""

    _grpc = grpc.aio

    async def decide(
        self,
        record: Mapping[str, Any] | Any,
        *,
        timeout: float | None = None,
        reasons: int = 0,
        request_id: str = "",
    ) -> Decision:
        """Decide one record on the server.

        Args:
            record: As for `Client.decide`.
            timeout: This call's deadline in seconds. It defaults to the client's.
            reasons: How many reasons to give each decision. The server needs `allow_explain`.
            request_id: Your own id for the call, which the server puts in its trace and its log.

        Returns:
            The decision.

        Raises:
            LayaError: As for `Client.decide`.
        """
        request = self._decide_request(
            forms.single(record), SINGLE_OUTPUTS, "raise", reasons, request_id
        )
        return client_codec.parse_decision(await self._send(request, timeout))

    async def decide_many(
        self,
        records: Any,
        errors: Literal["raise", "keep"] = "raise",
        *,
        timeout: float | None = None,
        reasons: int = 0,
        request_id: str = "",
    ) -> Decisions:
        """Decide several records in one request.

        Args:
            records: Mappings, a DataFrame or a 2-D array.
            errors: With "raise", a record that is invalid or has no answer fails the call. With
                "keep", that record gets `action=None` and an `error`.
            timeout: This call's deadline in seconds. It defaults to the client's.
            reasons: How many reasons to give each decision. The server needs `allow_explain`.
            request_id: Your own id for the call, which the server puts in its trace and its log.

        Returns:
            One decision for each record, in order.

        Raises:
            LayaError: As for `Client.decide`. An error about one record names its row.
        """
        request = self._decide_request(records, BATCH_OUTPUTS, errors, reasons, request_id)
        return (
            client_codec.parse_decisions(await self._send(request, timeout))
            if request
            else _no_decisions()
        )

    async def explain(
        self, record: Mapping[str, Any] | Any, *, timeout: float | None = None
    ) -> Explanation:
        """Ask the server why a record gets its action, and what would change it.

        Args:
            record: As for `Client.decide`.
            timeout: This call's deadline in seconds. It defaults to the client's.

        Returns:
            The decision with its reasons. If the record has no answer, its `error` is set.

        Raises:
            InvalidInput: The server's `allow_explain` setting is off.
            LayaError: The call itself failed, as for `Client.decide`.
        """
        return client_codec.parse_explanation(
            await self._send(self._explain_request(record), timeout)
        )

    async def _send(self, request: Any, timeout: float | None, method: str = INFER) -> bytes:
        retry = self._retry_state(timeout)
        while True:
            try:
                return await self._call(request, retry, method)  # type: ignore[no-any-return]
            except grpc.RpcError as rpc_error:
                error = client_codec.error_from_rpc(rpc_error, retry.address)
                await asyncio.sleep(retry.backoff_after(error))

    def _retire(self, channel: Any) -> None:
        _closing.add(task := asyncio.create_task(channel.close(RETIRE_SECONDS)))
        task.add_done_callback(_closing.discard)

    async def close(self) -> None:
        """Close the connections. A later call opens them again."""
        await asyncio.gather(*self._disconnect())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
