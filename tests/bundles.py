"""Small bundles whose answers can be worked out by hand, and a spy on their models."""

from pathlib import Path

import numpy as np
import onnx.parser
import tomli_w

SAMPLES = Path(__file__).parent / "samples"
AMOUNT = {"name": "amount", "type": "number"}


def feature(name, type="number", **keys):
    return {"name": name, "type": type, **keys}


def rule_only(name, type="number", **keys):
    return feature(name, type, model=False, **keys)


def graph(text):
    header = '<ir_version: 9, opset_import: ["" : 19]>'
    return onnx.parser.parse_model(header + text).SerializeToString()


def _floats(values):
    return ", ".join(f"{value:.9e}" for value in np.ravel(values))


def linear(weights, bias):
    """softmax(x @ weights + bias)."""
    width, classes = np.shape(weights)
    return graph(f"""
        linear (float[N, {width}] x) => (float[N, {classes}] p)
        <float[{width}, {classes}] w = {{{_floats(weights)}}},
         float[{classes}] b = {{{_floats(bias)}}}>
        {{ z = Gemm(x, w, b)  p = Softmax(z) }}""")


def constant(*probabilities, width=1):
    return linear(np.zeros((width, len(probabilities))), np.log(probabilities))


def by_amount(width=1):
    """`block` is the more likely above 100 in the first column."""
    weights = np.zeros((width, 2))
    weights[0, 1] = 0.05
    return linear(weights, [0, -5])


def fragile(width=1):
    """As `by_amount`, but a real fault from 1,000 up (an index out of range), and NaN below 0."""
    return graph(f"""
        fragile (float[N, {width}] x) => (float[N, 2] p)
        <int64[1] first = {{0}}, float[1] table = {{0}}, float k = {{1000}}, float zero = {{0}},
         float[2] w = {{0, 0.05}}, float[2] b = {{0, -5}}>
        {{
            amount = Gather<axis = 1>(x, first)
            thousands = Div(amount, k)
            index = Cast<to = 7>(thousands)
            nothing = Gather(table, index)
            root = Sqrt(amount)
            nan_if_negative = Mul(root, zero)
            same = Sum(amount, nothing, nan_if_negative)
            scaled = Mul(same, w)
            z = Add(scaled, b)
            p = Softmax(z)
        }}""")


def write(folder, *, onnx=None, rules=None, files=None, model=None, **manifest):
    """A bundle of one feature, `amount`, and the model `by_amount`, unless told otherwise."""
    folder.mkdir(parents=True, exist_ok=True)
    model = {"path": "model.onnx", "classes": ["allow", "block"], **(model or {})}
    manifest = {
        "format": 1,
        "name": "payments",
        "version": "v1",
        "actions": ["allow", "block", "review"],
        "features": [AMOUNT],
        "model": {key: value for key, value in model.items() if value is not None},
        **({"rules": {"path": "rules.laya"}} if rules is not None else {}),
        **manifest,
    }
    texts = {
        "laya.toml": tomli_w.dumps({k: v for k, v in manifest.items() if v is not None}),
        "rules.laya": rules or "",
        **(files or {}),
    }
    for name, text in texts.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    (folder / "model.onnx").write_bytes(onnx or by_amount())
    return folder


def rung(runtime, index=0):
    return runtime._current().ladder.breaker.rungs[index]


def spy(runtime):
    """The number of rows in each call of the model, from now on."""
    calls, score = [], rung(runtime).score

    def counted(batch, rows):
        calls.append(len(rows))
        return score(batch, rows)

    rung(runtime).score = counted
    return calls


def essence(decision):
    """What must be the same wherever and whenever a record is decided."""
    fields = decision.to_dict() if hasattr(decision, "to_dict") else dict(decision)
    del fields["id"]
    fields["source"] = "model" if fields["source"] == "exact" else fields["source"]
    fields["error"] = fields["error"] and fields["error"].partition(": ")[2]
    return fields | {"rules": tuple(fields["rules"]), "flags": tuple(fields["flags"])}
