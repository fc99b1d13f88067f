"""Sorting requests by how long they will take, so that quick ones need not wait for slow ones.

A transformer takes milliseconds for a short text, and tens of times as long for a long one.
"""

from bisect import bisect_left

from shared_core.pipeline.executor import parse
from shared_core.pipeline.request import Request, RequestPart

QUICK = 0
"""The lane of requests that run no transformer: they have no text, or are all exact hits."""
MAX_BYTES = (256, 1024)
"""The largest requests in the next lanes. The last lane has no limit."""
LANES = len(MAX_BYTES) + 2
MAX_LOOKED_UP_ROWS = 16
MAX_LOOKED_UP_BYTES = 1 << 16


def lane_of(request: Request) -> int:
    """Return a request's lane. A lower one is quicker."""
    for part in request.parts:
        if part.pipeline.reads_raw_text and not _is_cached(request, part):
            return 1 + bisect_left(MAX_BYTES, request.size)
    return QUICK


def _is_cached(request: Request, part: RequestPart) -> bool:
    """Look ahead in the exact cache, which changes nothing. A large request is not worth it."""
    state = part.pipeline.cache_state
    if not state or request.rows > MAX_LOOKED_UP_ROWS or request.size > MAX_LOOKED_UP_BYTES:
        return False
    return state.exact.holds(parse(part.pipeline, [part]).values)
