"""The converter for CatBoost's category statistics, which it calls CTRs.

CatBoost hashes a *combination* of categories, and of tests on other features, to 64 bits. The hash
looks up the counts of training labels for that combination, and each statistic is a ratio of those
counts. In the graph, all combinations share one table, which maps a hash to the position of its
precomputed statistics.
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
EMPTY_KEY = 2**64 - 1
"""The key of an empty slot in CatBoost's hash table."""


def convert(dump: dict[str, Any], features: Features) -> tuple[Tensor, list[float]]:
    """Return a tensor with a column for each statistic, and each statistic's default value.

    The tensor is NaN for a combination that training never saw, and the default applies there. In
    `features`, each category must already be replaced by its hash.
    """
    ctrs = dump["features_info"]["ctrs"]
    ctrs_by_combination: dict[str, list[int]] = defaultdict(list)
    for ctr_index, ctr in enumerate(ctrs):
        ctrs_by_combination[json.dumps(ctr["elements"], sort_keys=True)].append(ctr_index)
    combinations = sorted(ctrs_by_combination, key=lambda key: len(json.loads(key)))
    salts = np.random.default_rng(0).integers(2**63, size=len(combinations))

    # The table starts with a row of NaN, which unknown hashes point to.
    values = [np.full(max(map(len, ctrs_by_combination.values())), np.nan)]
    keys, starts, size = [], [], len(values[0])
    combination_of, offset = np.empty((2, len(ctrs)), np.int64)
    for index, combination in enumerate(combinations):
        ctr_indices = ctrs_by_combination[combination]
        combination_of[ctr_indices], offset[ctr_indices] = index, np.arange(len(ctr_indices))
        hashes, rows = _statistics_table(
            [ctrs[ctr_index] for ctr_index in ctr_indices], dump["ctr_data"]
        )
        keys.append(hashes.view(np.int64) + salts[index])
        starts.append(size + np.arange(len(rows)) * len(ctr_indices))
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
    defaults = [float(_ratio(ctr, 0, 0)) for ctr in ctrs]
    return (start[combination_of] + offset).look_up(np.concatenate(values)), defaults


def _statistics_table(
    ctrs: list[dict[str, Any]], tables: dict[str, Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return one combination's hashes seen in training, and their `[hashes, ctrs]` statistics."""
    counts = {name: _counts(tables[name]) for name in {ctr["identifier"] for ctr in ctrs}}
    hashes = np.unique(np.concatenate([keys for keys, _ in counts.values()]))
    rows = np.full((len(hashes), len(ctrs)), np.nan)
    for column, ctr in enumerate(ctrs):
        keys, label_counts = counts[ctr["identifier"]]
        kind, border = ctr["ctr_type"], ctr["target_border_idx"]
        if kind in ("Counter", "FeatureFreq"):
            count, total_count = (
                label_counts[:, 0],
                tables[ctr["identifier"]]["counter_denominator"],
            )
        elif kind in ("BinarizedTargetMeanValue", "FloatTargetMeanValue"):
            count, total_count = label_counts.T
        elif kind in ("Buckets", "Borders"):
            count = (
                label_counts[:, border]
                if kind == "Buckets"
                else label_counts[:, border + 1 :].sum(axis=1)
            )
            total_count = label_counts.sum(axis=1)
        else:
            raise Unconvertible(f"CatBoost with statistics of the type {kind}")
        rows[np.searchsorted(hashes, keys), column] = _ratio(ctr, count, total_count)
    return hashes, rows


def _counts(table: dict[str, Any]) -> tuple[NDArray[np.uint64], NDArray[np.float64]]:
    cells = np.array(table["hash_map"], object).reshape(-1, table["hash_stride"])
    keys = np.array(list(map(int, cells[:, 0])), np.uint64)
    return keys[keys != EMPTY_KEY], cells[keys != EMPTY_KEY, 1:].astype(np.float64)


def _ratio(ctr: dict[str, Any], count: Any, total_count: Any) -> Any:
    """Compute a statistic in FP32, as CatBoost does."""
    keys = "prior_numerator", "prior_denomerator", "shift", "scale"
    numerator, denominator, shift, scale = (np.float32(ctr[key]) for key in keys)
    with np.errstate(all="ignore"):
        return (
            (np.float32(count) + numerator) / (np.float32(total_count) + denominator) + shift
        ) * scale


def _hashes(combinations: list[list[Any]], info: dict[str, Any], features: Features) -> str:
    """Add `[rows, combinations]` 64-bit hashes. `combinations` must be sorted by length."""
    builder = features.inputs.builder
    elements = {json.dumps(e): e for combination in combinations for e in combination}
    positions = {key: index for index, key in enumerate(elements)}
    x = join([_element(element, info, features) for element in elements.values()])
    parts = []
    for length in sorted(set(map(len, combinations))):
        members = [[positions[json.dumps(e)] for e in c] for c in combinations if len(c) == length]
        hashed = None
        for step, columns in enumerate(np.transpose(members)):
            factor = np.uint64(pow(MULTIPLIER, length - step + 1, 2**64)).view(np.int64)
            term = builder.add("Mul", x[columns].apply("Cast", to=INT64), np.array(factor))
            hashed = builder.add("Add", hashed, term) if hashed else term
        parts.append(hashed)
    return builder.add("Concat", *parts, axis=1)


def _element(element: dict[str, Any], info: dict[str, Any], features: Features) -> Tensor:
    if element["combination_element"] == "float_feature":
        float_feature = info["float_features"][element["float_feature_index"]]
        x = features[float_feature["flat_feature_index"]].numbers()
        threshold = trees.seen_as_fp32(float(np.float32(element["border"])), inclusive=True)
        return x.if_missing(
            float_feature["nan_value_treatment"] == "AsTrue", (x > threshold).as_number()
        )
    category = info["categorical_features"][element["cat_feature_index"]]
    x = features[category["flat_feature_index"]].numbers()
    return x.equals(element["value"]).as_number() if "value" in element else x
