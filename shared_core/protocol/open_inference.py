"""The Open Inference Protocol's names and tensor encodings, for both client and server."""

import math
import re
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shared_core.api.errors import InvalidInput, show, suggest

SERVICE = "inference.GRPCInferenceService"
METHODS = (
    "ServerLive",
    "ServerReady",
    "ServerMetadata",
    "ModelReady",
    "ModelMetadata",
    "ModelConfig",
    "RepositoryIndex",
    "ModelInfer",
)
API_KEY_HEADER = "triton-grpc-protocol-api-key"
JSON_LENGTH_HEADER = "inference-header-content-length"

OUTPUTS = {"action": "BYTES", "confidence": "FP32", "probabilities": "FP32", "details": "BYTES"}

_LENGTH = struct.Struct("<I")
_NUMBERS: dict[str, np.dtype[Any]] = {"FP32": np.dtype("<f4"), "FP64": np.dtype("<f8")}


def output_names(requested: Iterable[str]) -> tuple[str, ...]:
    """Return the outputs to compute, by default all. Raises `InvalidInput` for an unknown one."""
    names = tuple(dict.fromkeys(requested) or OUTPUTS)
    for name in (name for name in names if name not in OUTPUTS):
        raise InvalidInput(f"unknown output {show(name)}; {suggest(name, OUTPUTS)}")
    return names


def json_length(header: str, body_size: int) -> int:
    """Return the size of an HTTP body's JSON part, given the header that says so, if any."""
    if header and not (re.fullmatch("[0-9]{1,10}", header) and int(header) <= body_size):
        raise InvalidInput(
            "Inference-Header-Content-Length must be the size of the body's JSON part"
        )
    return int(header or body_size)


def encode_output(data: list[bytes] | NDArray[Any]) -> tuple[tuple[int, ...], bytes]:
    """Return an output's shape and its binary form."""
    if isinstance(data, list):
        return (len(data), 1), pack_strings(data)
    return data.shape, data.tobytes()


def pack_strings(strings: Iterable[bytes]) -> bytes:
    """Encode a BYTES tensor: each string follows its length, a little-endian uint32."""
    return b"".join([_LENGTH.pack(len(string)) + string for string in strings])


def unpack_strings(raw: bytes, count: int) -> list[bytes]:
    """Decode a BYTES tensor. Raise `InvalidInput` unless it has exactly `count` strings."""
    strings, end = [], 0
    try:
        for _ in range(count):
            start = end + 4
            end = start + _LENGTH.unpack_from(raw, end)[0]
            strings.append(raw[start:end])
    except struct.error:
        end = -1
    if end != len(raw):
        raise InvalidInput(
            f"the tensor's shape declares {count} strings, but its data does not match"
        )
    return strings


class TensorHeader(NamedTuple):
    """A tensor's name, data type and shape, without its data."""

    name: str
    datatype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, message: Any) -> "TensorHeader":
        return cls(message.name, message.datatype, tuple(message.shape))

    def decode(self, raw: bytes) -> list[bytes] | NDArray[Any]:
        """Decode an input's data: a list of bytes for strings, and an array for numbers."""
        has_strings = self.datatype == "BYTES" or self.name == "records"
        return self.strings(raw) if has_strings else self.numbers(raw)

    def strings(self, raw: bytes) -> list[bytes]:
        """Decode the data of a BYTES tensor of shape `[N]` or `[N, 1]`."""
        shape = self.shape
        if self.datatype != "BYTES" or not shape or shape[0] < 0 or shape[1:] not in ((), (1,)):
            raise self._mismatch("BYTES [N, 1]")
        return unpack_strings(raw, shape[0])

    def numbers(self, raw: bytes) -> NDArray[Any]:
        """Decode the data of a 2-D FP32 or FP64 tensor."""
        shape, dtype = self.shape, _NUMBERS.get(self.datatype)
        if dtype is None or len(shape) != 2 or shape[0] < 0 or not 0 <= shape[1] < 1 << 31:
            raise self._mismatch("FP32 or FP64 [N, size]")
        if len(raw) != math.prod(shape) * dtype.itemsize:
            raise self._mismatch("data whose length matches that shape")
        return np.frombuffer(raw, dtype).reshape(shape)

    def _mismatch(self, expected: str) -> InvalidInput:
        actual = f"{show(self.datatype)} {show(list(self.shape))}"
        return InvalidInput(f"input {show(self.name)} is {actual}; expected {expected}")


def raw_contents(tensor: Any) -> bytes:
    """Return as raw bytes a tensor's typed `contents`, which Go and Java clients often use."""
    if tensor.datatype in _NUMBERS:
        numbers = getattr(tensor.contents, f"{tensor.datatype.lower()}_contents")
        return np.array(numbers, _NUMBERS[tensor.datatype]).tobytes()
    return pack_strings(tensor.contents.bytes_contents)
