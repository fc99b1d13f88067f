"""Templates for a new bundle's manifest and rules file."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from shared_core.toolkit.bundles import MANIFEST

Features = Sequence[Mapping[str, Any]]
Gate = Mapping[str, str] | None

_GATE = """
# A gate runs after the model. `laya-plugins evaluate` suggests a threshold.
{gate}
[cache]
mode = "exact"           # `laya-plugins replay` compares off, exact, similar and learned
"""
_NO_GATE = """\
# [[gate]]
# when = {when}
# flag = "check"         # or: action = "review", with "review" added to `actions`
"""


def write(
    folder: Path,
    name: str,
    version: str,
    model: Mapping[str, Any],
    features: Features,
    gate: Gate = None,
) -> None:
    """Write the manifest and an example rules file into `folder`."""
    manifest = _manifest(name, version, model, features, gate)
    (folder / MANIFEST).write_text(manifest, encoding="utf-8")
    rules = _rules(features, model["classes"], model["kind"])
    (folder / "rules.laya").write_text(rules, encoding="utf-8")


def _manifest(
    name: str, version: str, model: Mapping[str, Any], features: Features, gate: Gate
) -> str:
    is_regressor = model["kind"] == "scores"
    actions = [] if is_regressor else list(model["classes"])
    actions += [gate["action"]] if gate and gate["action"] not in actions else []
    example = (
        f"{_quote_name('score.' + model['classes'][0])} > 1" if is_regressor else "confidence < 0.7"
    )
    example_gate = _NO_GATE.format(when=json.dumps(example))
    parts = [
        "# Written by laya-plugins, and yours to edit. See docs/bundles.md.\n",
        tomli_w.dumps({"format": 1, "name": name, "version": version}),
        "\n# The possible answers. To use another in a rule or a gate, add it here.\n",
        tomli_w.dumps({"actions": actions}) if actions else '# actions = ["allow", "review"]\n',
        "# If the model has no usable answer, the first of these that the rules allow is given.\n",
        "fallback_actions = []\n",
        "\n",
        ""
        if "path" in model
        else "# A Python model. It loads only where the setting `model` names it.\n",
        tomli_w.dumps({"model": model}),
        '# bands = [{ below = 0.5, action = "allow" }, { action = "review" }]\n'
        if is_regressor
        else "",
        "\n# The model takes its features in this order. A missing value is invalid, unless the\n"
        "# feature has a `default` or is `optional`. `min` and `max` set a valid range.\n",
        *(f"[[features]]\n{tomli_w.dumps(feature)}\n" for feature in features),
        '[rules]\npath = "rules.laya"\n',
        _GATE.format(gate=f"[[gate]]\n{tomli_w.dumps(gate)}" if gate else example_gate),
    ]
    return "".join(parts)


def _rules(features: Features, classes: Sequence[str], kind: str) -> str:
    """Return a rules file with a commented-out example that uses this bundle's names."""
    number = next((feature["name"] for feature in features if feature["type"] == "number"), None)
    when = (
        f"{_quote_name(number)} > 1000"
        if number
        else f"missing({_quote_name(features[0]['name'])})"
    )
    effect = (
        "add flag watch"
        if kind == "scores"
        else f"forbid {json.dumps(classes[0], ensure_ascii=False)}"
    )
    example = f"rule example {{\n  when: {when}\n  if_missing: skip\n  then: {effect}\n}}"
    return (
        "# Rules apply to every answer, whatever the model says. See docs/rules.md.\n"
        "# Effects: forbid A, only [A, B], force A, set name = value, add flag name.\n#\n"
        + "".join(f"# {line}\n" for line in example.splitlines())
    )


def _quote_name(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d][\w.]*", name) else f"`{name}`"
