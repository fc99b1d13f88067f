"""CatBoost's statistics of categories, which it calls CTRs.

A *combination* of categories, and of tests on other features, is hashed to 64 bits. The hash finds
the counts of training labels for that combination, and each of its statistics is a ratio of those.
Here all the combinations share one table, from a hash to the place of its finished statistics.
"""

import json
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laya_plugins.build.pack import trees
from laya_plugins.build.pack.convert.features import Features
from laya_plugins.build.pack.graph import DOUBLE, INT64, Tensor, Unconvertible, join

MULTIPLIER = 0x4906BA494954CB65
"""For each element `x` of a combination, `hash = MULTIPLIER * (hash + MULTIPLIER * x)`."""
FREE = 2**64 - 1
"""The key of a slot of CatBoost's table that holds nothing."""


def convert(dump: dict[str, Any], features: Features) -> tuple[Tensor, list[float]]:
    """Each statistic, or NaN for a combination that training never saw; and its value then.

    `features` has each category as its hash.
    """
    ctrs = dump["features_info"]["ctrs"]
    users: dict[str, list[int]] = defaultdict(list)
    for number, ctr in enumerate(ctrs):
        users[json.dumps(ctr["elements"], sort_keys=True)].append(number)
    combinations = sorted(users, key=lambda key: len(json.loads(key)))
    salts = np.random.default_rng(0).integers(2**63, size=len(combinations))

    # The table starts with a row of NaN, where the hashes that it lacks lead.
    values = [np.full(max(map(len, users.values())), np.nan)]
    keys, starts, size = [], [], len(values[0])
    owner, offset = np.empty((2, len(ctrs)), np.int64)
    for at, combination in enumerate(combinations):
        numbers = users[combination]
        owner[numbers], offset[numbers] = at, np.arange(len(numbers))
        hashes, rows = _rows([ctrs[number] for number in numbers], dump["ctr_data"])
        keys.append(hashes.view(np.int64) + salts[at])
        starts.append(size + np.arange(len(rows)) * len(numbers))
        values.append(rows.ravel())
        size += rows.size

    builder = features.inputs.builder
    hashed = _hashes(list(map(json.loads, combinations)), dump["features_info"], features)
    found = builder.add(
        "LabelEncoder",
        builder.add("Add", hashed, salts),
        domain="ai.onnx.ml",
        keys_int64s=np.concatenate(keys).tolist(),
        values_int64s=np.concatenate(starts).tolist(),
        default_int64=0,
    )
    start = Tensor(builder, builder.add("Cast", found, to=DOUBLE), len(combinations))
    unseen = [float(_ratio(ctr, 0, 0)) for ctr in ctrs]
    return (start[owner] + offset).look_up(np.concatenate(values)), unseen


def _rows(ctrs: list[dict[str, Any]], tables: dict[str, Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The hashes of one combination that training saw, and each statistic for each."""
    counts = {name: _counts(tables[name]) for name in {ctr["identifier"] for ctr in ctrs}}
    hashes = np.unique(np.concatenate([keys for keys, _ in counts.values()]))
    rows = np.full((len(hashes), len(ctrs)), np.nan)
    for column, ctr in enumerate(ctrs):
        keys, counted = counts[ctr["identifier"]]
        kind, border = ctr["ctr_type"], ctr["target_border_idx"]
        if kind in ("Counter", "FeatureFreq"):
            good, whole = counted[:, 0], tables[ctr["identifier"]]["counter_denominator"]
        elif kind in ("BinarizedTargetMeanValue", "FloatTargetMeanValue"):
            good, whole = counted.T
        elif kind in ("Buckets", "Borders"):
            good = counted[:, border] if kind == "Buckets" else counted[:, border + 1 :].sum(axis=1)
            whole = counted.sum(axis=1)
        else:
            raise Unconvertible(f"CatBoost with statistics of the type {kind}")
        rows[np.searchsorted(hashes, keys), column] = _ratio(ctr, good, whole)
    return hashes, rows


def _counts(table: dict[str, Any]) -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
    cells = np.array(table["hash_map"], object).reshape(-1, table["hash_stride"])
    keys = np.array(list(map(int, cells[:, 0])), np.uint64)
    return keys[keys != FREE], cells[keys != FREE, 1:].astype(np.float64)


def _ratio(ctr: dict[str, Any], good: Any, whole: Any) -> Any:
    """In FP32, as CatBoost has it."""
    keys = "prior_numerator", "prior_denomerator", "shift", "scale"
    numerator, denominator, shift, scale = (np.float32(ctr[key]) for key in keys)
    with np.errstate(all="ignore"):
        return ((np.float32(good) + numerator) / (np.float32(whole) + denominator) + shift) * scale


def _hashes(combinations: list[list[Any]], info: dict[str, Any], features: Features) -> str:
    """`[rows, combinations]` of 64-bit integers. The combinations come in order of length."""
    builder = features.inputs.builder
    elements = {json.dumps(e): e for combination in combinations for e in combination}
    places = {key: at for at, key in enumerate(elements)}
    x = join([_element(element, info, features) for element in elements.values()])
    parts = []
    for length in sorted(set(map(len, combinations))):
        members = [[places[json.dumps(e)] for e in c] for c in combinations if len(c) == length]
        hashed = None
        for step, columns in enumerate(np.transpose(members)):
            factor = np.uint64(pow(MULTIPLIER, length - step + 1, 2**64)).view(np.int64)
            term = builder.add("Mul", x[columns].apply("Cast", to=INT64), np.array(factor))
            hashed = builder.add("Add", hashed, term) if hashed else term
        parts.append(hashed)
    return builder.add("Concat", *parts, axis=1)


def _element(element: dict[str, Any], info: dict[str, Any], features: Features) -> Tensor:
    if element["combination_element"] == "float_feature":
        number = info["float_features"][element["float_feature_index"]]
        x = features[number["flat_feature_index"]].numbers()
        edge = trees.seen_as_fp32(float(np.float32(element["border"])), inclusive=True)
        return x.if_missing(number["nan_value_treatment"] == "AsTrue", (x > edge).as_number())
    category = info["categorical_features"][element["cat_feature_index"]]
    x = features[category["flat_feature_index"]].numbers()
    return x.equals(element["value"]).as_number() if "value" in element else x
