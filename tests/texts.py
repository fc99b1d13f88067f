"""A transformer in miniature, and a Python model, for tests that download nothing."""

import json

import numpy as np

from tests.bundles import graph

WORDS = ["[UNK]", "refund", "thanks", "退"]
TOKENIZER = json.dumps(
    {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "unk_token": "[UNK]",
            "vocab": {w: i for i, w in enumerate(WORDS)},
        },
    }
)
_INPUTS = "(int64[N, T] input_ids, int64[N, T] attention_mask)"
_TABLE = "float[4, 2] table = {0.25, 0, 0, 1, 1, 0, 0, 1}"

ENCODER = graph(f"g {_INPUTS} => (float[N, T, 2] h) <{_TABLE}> {{ h = Gather(table, input_ids) }}")

# Its logits count the words for each class.
CLASSIFIER = graph(f"""g {_INPUTS} => (float[N, 2] logits)
    <{_TABLE}, int64[1] last = {{2}}, int64[1] words = {{1}}> {{
        h = Gather(table, input_ids)  mask = Cast<to = 1>(attention_mask)  m = Unsqueeze(mask, last)
        kept = Mul(h, m)  logits = ReduceSum<keepdims = 0>(kept, words) }}""")


def classifier_parts(**keys):
    return {
        "onnx": CLASSIFIER,
        "model": {"scores": "logits"},
        "features": [{"name": "text", "type": "text", "tokenizer": "tokenizer.json", **keys}],
        "files": {"tokenizer.json": TOKENIZER},
    }


class Keywords:
    def __init__(self, bundle):
        self.words = (bundle / "words.txt").read_text(encoding="utf-8").split()

    def predict_proba(self, texts):
        hits = np.array([any(word in text for word in self.words) for text in texts])
        return np.where(hits[:, None], [0.1, 0.9], [0.8, 0.2])


KEYWORDS = {
    "model": {"path": None},
    "features": [{"name": "text", "type": "text"}],
    "files": {"words.txt": "refund 退款"},
}
