"""The Open Inference Protocol's names and tensor encodings, for both ends of the wire."""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shared_core.errors import InvalidInput, show

SERVICE = "inference.GRPCInferenceService"
METHODS = (
    "ServerLive",
    "ServerReady",
    "ServerMetadata",
    "ModelReady",
    "ModelMetadata",
    "ModelInfer",
)
API_KEY_HEADER = "triton-grpc-protocol-api-key"

OUTPUTS = {"action": "BYTES", "confidence": "FP32", "probabilities": "FP32", "details": "BYTES"}

_LENGTH = struct.Struct("<I")
_NUMBERS = {"FP32": ("<f4", "fp32_contents"), "FP64": ("<f8", "fp64_contents")}


def pack_strings(strings: Iterable[bytes]) -> bytes:
    return b"".join([_LENGTH.pack(len(string)) + string for string in strings])


def unpack_strings(raw: bytes, count: int) -> list[bytes]:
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
            f"the tensor's bytes do not hold the {count} strings that its shape says"
        )
    return strings


def read_strings(tensor: Any, raw: bytes | None) -> list[bytes]:
    """A BYTES tensor of `[N, 1]` or `[N]`, sent raw or in its `contents`."""
    shape: Sequence[int] = tensor.shape
    if tensor.datatype != "BYTES" or not shape or shape[0] < 0 or shape[1:] not in ([], [1]):
        raise _mismatch(tensor, "BYTES [N, 1]")
    if raw is not None:
        return unpack_strings(raw, shape[0])
    if len(tensor.contents.bytes_contents) != shape[0]:
        raise _mismatch(tensor, "as many strings as the shape says")
    return list(tensor.contents.bytes_contents)


def read_numbers(tensor: Any, raw: bytes | None) -> NDArray[Any]:
    """An FP32 or FP64 tensor of two dimensions, sent raw or in its `contents`."""
    shape = tuple(tensor.shape)
    if tensor.datatype not in _NUMBERS or len(shape) != 2 or shape[0] < 0 or shape[1] < 1:
        raise _mismatch(tensor, "FP32 or FP64 [N, size]")
    dtype, contents = _NUMBERS[tensor.datatype]
    if raw is None:
        raw = np.array(getattr(tensor.contents, contents), dtype).tobytes()
    if len(raw) != math.prod(shape) * np.dtype(dtype).itemsize or shape[1] >= 1 << 31:
        raise _mismatch(tensor, "as many numbers as the shape says")
    return np.frombuffer(raw, dtype).reshape(shape)


def _mismatch(tensor: Any, expected: str) -> InvalidInput:
    found = f"{show(tensor.datatype)} {show(list(tensor.shape))}"
    return InvalidInput(f"input {show(tensor.name)} is {found}; expected {expected}")
