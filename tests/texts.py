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


TOPICS = {
    "billing": "invoice charge payment receipt billed fee 发票 付款",
    "delivery": "parcel courier shipping tracking package delayed 快递 包裹",
    "login": "password username locked account reset access 密码 账号",
    "returns": "refund exchange damaged faulty warranty replace 退货 换货",
}
FILLERS = "please help me with my the about your today thanks hello question again 你好 请问"


def tickets(count, topics=tuple(TOPICS), seed=0):
    """Texts that seldom repeat, and their topics. Some also have a word of another topic."""
    random = np.random.default_rng(seed)
    chosen, texts = random.choice(list(topics), count).tolist(), []
    for topic in chosen:
        words = [
            *random.choice(TOPICS[topic].split(), random.integers(1, 4)),
            *random.choice(TOPICS[random.choice(list(topics))].split(), int(random.random() < 0.4)),
            *random.choice(FILLERS.split(), random.integers(2, 6)),
        ]
        texts.append(" ".join(random.permutation(words)))
    return texts, chosen


class Topics:
    """A model that counts each topic's words. It counts its calls' rows too."""

    fingerprint = "topics"

    def __init__(self, bundle=None):
        self.rows = 0

    def predict_proba(self, texts):
        self.rows += len(texts)
        counts = [
            [
                sum(text.count(word) * (3 + n / 3) for n, word in enumerate(words.split()))
                for words in TOPICS.values()
            ]
            for text in texts
        ]
        odds = np.exp(np.minimum(counts, 12))
        return odds / odds.sum(axis=1, keepdims=True)


TOPIC_BUNDLE = {
    "model": {"path": None, "classes": list(TOPICS)},
    "actions": [*TOPICS, "review"],
    "features": [{"name": "text", "type": "text"}],
}
