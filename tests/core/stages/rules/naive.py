"""Generates random conditions, each as its text and as a plain function in three-valued logic.

The function takes a record, including the names that rules have set. It returns True, False, or
None for unknown. It shares no code with the compiler.
"""

import operator

from hypothesis import strategies as st

from tests.bundles import AMOUNT, rule_only

FEATURES = [
    AMOUNT,
    rule_only("x", optional=True),
    rule_only("y", min=-2, max=3),
    rule_only("new", "bool", optional=True),
    rule_only("ip", "category", values=["CN", "DE"], optional=True),
    rule_only("card", "category", values=["DE", "US"], default="US"),
    rule_only("note", "text", optional=True),
]
LISTED = ["kp", "DE"]

NUMBER = st.sampled_from([-2, -0.5, 0, 1, 2, 3])
COUNTRY = st.sampled_from(["CN", "DE", "de", "US", "KP"])
RECORD = st.fixed_dictionaries(
    {
        "amount": NUMBER,
        "x": NUMBER | st.none(),
        "y": NUMBER,
        "new": st.booleans() | st.none(),
        "ip": COUNTRY | st.none(),
        "card": COUNTRY,
        "note": st.text("ab退", max_size=4) | st.none(),
    }
)

COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
COMPARE |= {"==": operator.eq, "!=": operator.ne}
CALCULATE = {"+": operator.add, "-": operator.sub, "*": operator.mul}
CALCULATE["/"] = lambda a, b: a / b if b else None
SEARCH = {"contains": operator.contains, "starts_with": str.startswith, "ends_with": str.endswith}


def propagate_unknown(function, *parts):
    """Apply `function` to the parts' values. The result is unknown if any value is unknown."""

    def evaluate(record):
        values = [part(record) for part in parts]
        return None if None in values else function(*values)

    return evaluate


def name(field_name):
    return field_name, lambda record: record.get(field_name)


def infix(table):
    return lambda a, op, b: (f"({a[0]} {op} {b[0]})", propagate_unknown(table[op], a[1], b[1]))


def junction(op, parts):
    def evaluate(record):
        values = [part(record) for _, part in parts]
        decisive = op == "||"
        return decisive if decisive in values else None if None in values else not decisive

    return "(" + f" {op} ".join(text for text, _ in parts) + ")", evaluate


def membership(field_name, values, text=None):
    folded = [value.upper() for value in values]
    return f"{field_name} in {text or values}", propagate_unknown(
        lambda v: v.upper() in folded, name(field_name)[1]
    )


def search(function, needles):
    def matches_any(text):
        return any(SEARCH[function](text, needle) for needle in needles)

    return f"{function}(note, {needles})", propagate_unknown(matches_any, name("note")[1])


def compare_level(level, op, operand):
    """A comparison with an unset name is false, and `!=` is its opposite."""
    compared = propagate_unknown(COMPARE[op], name(level)[1], operand[1])
    return f"{level} {op} {operand[0]}", lambda r: compared(r) if level in r else op == "!="


SUM = st.recursive(
    st.sampled_from(["amount", "x", "y"]).map(name) | NUMBER.map(lambda n: (str(n), lambda _: n)),
    lambda inner: st.builds(infix(CALCULATE), inner, st.sampled_from(list(CALCULATE)), inner),
    max_leaves=3,
)
COMPARATOR = st.sampled_from(list(COMPARE))
ATOM = st.one_of(
    st.builds(infix(COMPARE), SUM, COMPARATOR, SUM),
    st.builds(
        lambda a, items: (
            f"{a[0]} not in {items}",
            propagate_unknown(lambda v: v not in items, a[1]),
        ),
        SUM,
        st.lists(NUMBER, max_size=3),
    ),
    st.just(name("new")),
    st.sampled_from(["x", "y", "ip", "note"]).map(
        lambda w: (f"missing({w})", lambda r: r[w] is None)
    ),
    st.builds(membership, st.sampled_from(["ip", "card"]), st.lists(COUNTRY, max_size=3)),
    st.just(membership("ip", LISTED, "@listed")),
    st.just(
        (
            "ip == card",
            propagate_unknown(lambda a, b: a.upper() == b.upper(), name("ip")[1], name("card")[1]),
        )
    ),
    st.builds(
        search,
        st.sampled_from(list(SEARCH)),
        st.lists(st.text("ab退", min_size=1, max_size=2), max_size=2),
    ),
)


def conditions(level):
    """Generate conditions that may read the names from `level0` to the one below `level`."""
    lower = st.sampled_from([f"level{n}" for n in range(level)]) if level else st.nothing()
    return st.recursive(
        ATOM | st.builds(compare_level, lower, COMPARATOR, SUM),
        lambda inner: (
            st.builds(
                junction, st.sampled_from(["&&", "||"]), st.lists(inner, min_size=2, max_size=4)
            )
            | inner.map(lambda part: (f"!({part[0]})", propagate_unknown(operator.not_, part[1])))
        ),
        max_leaves=10,
    )
