"""A naive implementation of windowed features, and records to compare on."""

import math
from fractions import Fraction

from hypothesis import strategies as st

AGGREGATES = ["count", "sum", "mean", "min", "max", "distinct", "since_last"]
CONDITIONS = {
    None: lambda record: True,
    "shop == 'a'": lambda record: record["shop"] == "a",
    "amount > 2": lambda record: record["amount"] is not None and record["amount"] > 2,
}
FIELDS = [
    {"name": "amount", "type": "number", "optional": True},
    {"name": "payment", "type": "id"},
    {"name": "card", "type": "id", "optional": True},
    {"name": "shop", "type": "category", "model": False, "optional": True},
    {"name": "at", "type": "time"},
]


def window(name, type="count", by="card", seconds=10, **keys):
    of = (
        {"of": "shop" if type == "distinct" else "amount"}
        if type not in ("count", "since_last")
        else {}
    )
    timing = {"window": f"{seconds}s", "time": "at"}
    table = {"name": name, "type": type, "by": by, "id": "payment", **timing, **of, **keys}
    return {key: value for key, value in table.items() if value is not None}


@st.composite
def windows(draw):
    return [
        window(
            f"w{number}",
            aggregate,
            by=draw(st.sampled_from(["card", ["card"], ["shop", "card"]])),
            seconds=draw(st.sampled_from([1, 3, 10])),
            current=draw(st.booleans()),
            when=(when := draw(st.sampled_from(list(CONDITIONS)))),
            if_missing=when and "skip",
        )
        for number, aggregate in enumerate(
            AGGREGATES + draw(st.lists(st.sampled_from(AGGREGATES), max_size=3))
        )
    ]


@st.composite
def histories(draw, start=1.7e9):
    """Records in order of arrival, with ties, late records, gaps, retries and reused ids."""
    random, records, now = draw(st.randoms(use_true_random=True)), [], start
    for number in range(draw(st.sampled_from([3, 20, 150]))):
        now += random.choice([0, 0, 0.5, 1, 1, 12 * (random.random() < 0.1)])
        record = {
            "payment": f"p{number}",
            "card": random.choice(["x", "x", "x", "y", None]),
            "shop": random.choice(["a", "a", "b", "c", "d", None]),
            "amount": random.choice([None, 0, 0.1, 2.5, -7.3, 1e6, round(random.random() * 9, 2)]),
            "at": now - random.choice([0, 0, 0, 0, 0.5, 3, 15]),
        }
        if records and (kind := random.random()) < 0.25:
            earlier = random.choice(records[-9:])
            changes = [{}, {}, {"amount": record["amount"]}, {"at": record["at"]}]
            record = earlier | changes[int(16 * kind)]
        records.append(record)
    return records


def naive_values(tables, records, conditions=CONDITIONS):
    """Return each record's windows, as of its arrival."""
    seen, results = [], []
    for record in records:
        if record in seen:
            results.append(results[records.index(record)])
            continue
        results.append({t["name"]: _value(t, seen, record, conditions) for t in tables})
        seen.append(record)
    return results


def _value(table, earlier, record, conditions):
    keys = [table["by"]] if isinstance(table["by"], str) else table["by"]
    if any(record[key] is None for key in keys):
        return None
    aggregate, seconds, of = table["type"], int(table["window"][:-1]), table.get("of")
    has_current = table.get("current", True) and aggregate != "since_last"
    inside = [
        other
        for other in [*earlier, *[record] * has_current]
        if all(other[key] == record[key] for key in keys)
        and record["at"] - seconds < other["at"] <= record["at"]
        and conditions[table.get("when")](other)
        and (of is None or other[of] is not None)
    ]
    values = [other[of or "at"] for other in inside]
    if aggregate in ("count", "distinct"):
        return len(values if aggregate == "count" else set(values))
    if aggregate == "sum":
        return float(sum(map(Fraction, values)))
    if not values:
        return table.get("default")
    if aggregate == "since_last":
        return record["at"] - max(values)
    return {"mean": math.fsum(values) / len(values), "min": min(values), "max": max(values)}[
        aggregate
    ]
