"""Answers a batch of requests, so that an error fails only the request that caused it."""

import logging
from collections.abc import Iterator, Sequence
from time import perf_counter

from shared_core.api.decision import Decisions
from shared_core.api.errors import LayaError, Unavailable
from shared_core.explain.explainer import explain_request
from shared_core.pipeline.executor import execute
from shared_core.pipeline.request import Request
from shared_core.serving import instrumentation
from shared_core.serving.lanes import QUICK, lane_of

log = logging.getLogger("laya_plugins")


def answer_all(requests: Sequence[Request]) -> list[Decisions | LayaError]:
    """Return each request's decisions or error, and record it in the metrics. Never raises."""
    started_at = perf_counter()
    answers = _answer_safely(requests)
    for request, answer in zip(requests, answers, strict=True):
        instrumentation.record(request, answer, started_at)
    return answers


def answer_by_lane(
    entries: Sequence[Request | LayaError],
) -> Iterator[tuple[bool, dict[int, Decisions | LayaError]]]:
    """Answer a platform's batch a lane at a time, quickest first. An error is its own answer.

    Yields whether this is the last lane, and its answers by index in `entries`.
    """
    answers: dict[int, Decisions | LayaError] = {}
    lanes: dict[int, dict[int, Request]] = {}
    for index, entry in enumerate(entries):
        if isinstance(entry, LayaError):
            answers[index] = entry
        else:
            lanes.setdefault(lane_of(entry) if len(entries) > 1 else QUICK, {})[index] = entry
    for lane in sorted(lanes) or [QUICK]:
        requests = lanes.pop(lane, {})
        answers.update(zip(requests, answer_all(list(requests.values())), strict=True))
        yield not lanes, answers
        answers = {}


def _answer_safely(requests: Sequence[Request]) -> list[Decisions | LayaError]:
    try:
        to_decide = []
        for request in requests:
            if request.options.explain:
                explain_request(request)
            else:
                to_decide.append(request)
        execute(to_decide)
    except Exception as error:
        if len(requests) > 1:  # find the request at fault by trying each alone
            return [_answer_safely([request])[0] for request in requests]
        return [_error_for_caller(requests[0], error)]
    return list(map(_read_answer, requests))


def _read_answer(request: Request) -> Decisions | LayaError:
    """The batch has been traced and counted by now, so a failure here must not repeat it."""
    try:
        return request.answer()
    except Exception as error:
        return _error_for_caller(request, error)


def _error_for_caller(request: Request, error: Exception) -> LayaError:
    """Log an unexpected exception, and keep its message from the caller."""
    if isinstance(error, LayaError):
        return error
    request_id = request.caller.request_id
    extra = {"fields": {"request_id": request_id}}
    log.error("request %r could not be decided", request_id, exc_info=error, extra=extra)
    return Unavailable("the request could not be decided; the server's log has the cause")
