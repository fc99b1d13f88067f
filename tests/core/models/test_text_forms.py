"""Prefixes, joined texts and truncation, on a transformer whose logits count words."""

import numpy as np
import pytest

from laya_plugins import BundleError
from tests import texts
from tests.bundles import feature, rule_only


def counted(decision):
    """The number of "refund" less that of "thanks"."""
    return round(np.log(decision.probabilities["block"] / decision.probabilities["allow"]))


@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ({}, -4),
        ({"truncation": "left"}, 4),
        ({"truncation": "middle"}, 0),
        ({"prefix": "refund "}, -2),
        ({"prefix": "thanks ", "truncation": "left"}, 2),
    ],
)
def test_what_is_kept_of_a_long_text(load, keys, count):
    runtime = load(**texts.classifier_parts(max_tokens=4, **keys))
    long, short = runtime.decide_many([{"text": "thanks " * 5 + "refund " * 5}, {"text": "refund"}])
    assert (counted(long), long.flags, short.flags) == (count, ("truncated",), ())


def test_joined_texts_are_read_as_one_and_both_are_in_the_caches_key(load):
    parts = texts.classifier_parts(join=["body"], optional=True)
    parts["features"].append(feature("body", "text", optional=True))
    runtime = load(**parts)
    records = [
        {"text": "refund", "body": "refund refund"},
        {"text": "refund", "body": "thanks thanks"},
        {"body": "refund"},
    ]
    assert [counted(runtime.decide(record)) for record in records] == [3, -1, 1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"join": ["bdy"]}, "is read with 'bdy'"),
        ({"pair": "note"}, "is read with 'note', which must be a text of the model"),
        ({"join": ["text"]}, "no tokenizer of its own"),
        ({"pair": "note", "truncation": "middle"}, "a `pair` is truncated on the right"),
    ],
)
def test_an_invalid_companion_is_refused(load, keys, message):
    parts = texts.classifier_parts(**keys)
    parts["features"].append(rule_only("note", "text"))
    with pytest.raises(BundleError, match=message):
        load(**parts)
