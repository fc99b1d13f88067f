"""A packed checkpoint and the official client, on every platform."""

import asyncio

import numpy as np
import pytest
import typesafe_sdk as sdk

from laya_plugins import Runtime
from tests import checkpoints
from tests.checkpoints import CHOICE, QUESTIONS, STATES, upstream
from tests.platforms.conformance.test_decisions import infer, send_concurrently
from tests.platforms.servers import KEY, details

checkpoints.need("laya")

TYPED = {
    "team": sdk.Choice(instructions=CHOICE["instructions"], criteria=CHOICE["criteria"]),
    "urgency": sdk.Score(**QUESTIONS["urgency"]),
    "refund": sdk.Noul(**QUESTIONS["refund"]),
}


@pytest.fixture(scope="module")
def agent(folders):
    import laya

    return laya.load(str(folders["team"] / "tiny"))


@pytest.fixture
def options(server, http):
    return {"base_url": server.url, "api_key": KEY, "timeout": 60}


def test_a_packed_question_is_an_ordinary_bundle(server, stock, folders):
    records = [{"state": state} for state in [*STATES, 7]]
    expected = Runtime.load(folders["team"]).decide_many(records, "keep")
    answers = send_concurrently(server, "team", [[record] for record in records], errors="keep")
    assert [answer.actions[0] for answer in answers] == expected.actions
    result = infer(stock, "team", records, partial=True)
    np.testing.assert_allclose(result.as_numpy("probabilities"), expected.probabilities, atol=1e-5)
    assert [detail["source"] for detail in details(result)] == ["exact"] * len(STATES) + [None]
    assert [tuple(detail["flags"]) for detail in details(result)] == [
        decision.flags for decision in expected
    ]


def assert_matches_upstream(agent, state, response):
    for name, question in QUESTIONS.items():
        expected, actual = (
            upstream(agent, state, question)[1],
            response.answers[name].model_dump(mode="json"),
        )
        assert actual.pop("legend", None) == expected.get("legend")
        for key, value in actual.items():
            assert value == pytest.approx(expected[key], abs=1e-4), key


def test_the_official_client(options, agent):
    with sdk.TypeSafeClient(**options) as client:
        for state in STATES[-5:]:  # the last two are long enough to be sent compressed
            assert_matches_upstream(
                agent, state, response := client.system_one(state=state, questions=TYPED)
            )
        assert (response.model, bool(response.request_id)) == ("tiny", True)
        assert response.raw_http_response.request.headers["content-encoding"] == "zstd"
        assert {"tiny", "team"} <= {model.name for model in client.models.list().models}
        bare = client.system_one(
            state="x", questions={"q": sdk.Choice(criteria={"low": None, "soon": None})}
        )
    assert bare.choices["q"].choice in ("low", "soon")
    assert bare.raw_http_response.json()["answers"]["q"]["action"] == "review", (
        "the bundle's gate set the action"
    )


def test_the_official_async_client_in_mixed_batches(options, agent):
    async def ask():
        async with sdk.AsyncTypeSafeClient(**options) as client:
            return await asyncio.gather(
                *(client.system_one(state=state, questions=TYPED) for state in states)
            )

    states = [f"{state} today" for state in STATES[:12]]
    for state, response in zip(states, asyncio.run(ask()), strict=True):
        assert_matches_upstream(agent, state, response)


def test_a_batch_has_upstreams_answers_and_token_counts(http, agent):
    states = STATES[-5:]
    reply = http.post("/v1/systemone/batch", json={"states": states, "questions": QUESTIONS}).json()
    expected = [agent.predict(state, QUESTIONS) for state in states]
    tokens = [result["usage"]["input_tokens"] for result in expected]
    assert [result["usage"]["input_tokens"] for result in reply["results"]] == tokens
    assert reply["total_usage"]["input_tokens"] == sum(tokens) > 0
    for ours, theirs in zip(reply["results"], expected, strict=True):
        assert ours["answers"]["team"]["choice"] == theirs["answers"]["team"]["choice"]
        noul = theirs["answers"]["refund"]["noul"]
        assert ours["answers"]["refund"]["noul"] == pytest.approx(noul, abs=1e-4)


def test_the_official_client_raises_its_typed_errors(options):
    reordered = CHOICE | {"criteria": dict(reversed(CHOICE["criteria"].items()))}
    for error, words, settings, request in [
        (
            sdk.TypeSafeUnprocessableEntityError,
            "laya-plugins pack",
            {},
            {"questions": {"q": reordered}},
        ),
        (
            sdk.TypeSafeUnprocessableEntityError,
            "box",
            {},
            {"questions": {"q": sdk.Box(instructions="x")}},
        ),
        (sdk.TypeSafeAuthenticationError, "API key", {"api_key": "wrong"}, {}),
        (sdk.TypeSafeNotFoundError, "no model 'absent'", {}, {"model": "absent"}),
    ]:
        with (
            sdk.TypeSafeClient(**options | settings) as client,
            pytest.raises(error, match=words) as caught,
        ):
            client.system_one(**{"state": "x", "questions": TYPED} | request)
        assert caught.value.request_id
