"""For tools: looking inside compiled rules."""

from shared_core.explain.checks import leaves
from shared_core.stages.parse.addresses import format_range
from shared_core.stages.rules import formatter, kernels, probes
from shared_core.stages.rules.compiler import SIGNALS, TRUNCATED, Compiler
from shared_core.stages.rules.functions import LOOKALIKES
from shared_core.stages.rules.graph import Condition, Operand, Term, intersect_terms
from shared_core.stages.rules.kernels import SIGNAL
from shared_core.stages.rules.lists import Lists
from shared_core.stages.rules.live_slots import LiveSlots
from shared_core.stages.rules.policy import Policy
from shared_core.stages.rules.problems import Problems, problems_in
from shared_core.stages.rules.program import RuleProgram, unpack
from shared_core.stages.rules.reader import check_effects, read_rules
from shared_core.stages.rules.region import INF, Region
from shared_core.stages.rules.spans import spans_in
from shared_core.stages.rules.syntax import parse_condition, parse_rules
from shared_core.stages.rules.texts import Text
from shared_core.stages.rules.tree import Duration, Node, Rule, RuleError
from shared_core.stages.rules.values import Value

__all__ = [
    "INF",
    "LOOKALIKES",
    "SIGNAL",
    "SIGNALS",
    "TRUNCATED",
    "Compiler",
    "Condition",
    "Duration",
    "Lists",
    "LiveSlots",
    "Node",
    "Operand",
    "Policy",
    "Problems",
    "Region",
    "Rule",
    "RuleError",
    "RuleProgram",
    "Term",
    "Text",
    "Value",
    "check_effects",
    "format_range",
    "formatter",
    "intersect_terms",
    "kernels",
    "leaves",
    "parse_condition",
    "parse_rules",
    "probes",
    "problems_in",
    "read_rules",
    "spans_in",
    "unpack",
]
