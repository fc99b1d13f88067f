"""A file of sentences as rules that compile for a bundle, and a bundle's rules as sentences."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from laya_plugins.sentences.meanings import constant
from laya_plugins.sentences.parser import Refusal
from laya_plugins.sentences.reader import read_sentence
from laya_plugins.sentences.vocabulary import Vocabulary
from shared_core.api.errors import BundleError
from shared_core.api.settings import Settings
from shared_core.toolkit.bundles import BundlePath, Folder, read_manifest
from shared_core.toolkit.records import build_fields
from shared_core.toolkit.rules import (
    Compiler,
    Lists,
    LiveSlots,
    Policy,
    Problems,
    Rule,
    RuleError,
    check_effects,
    formatter,
    parse_rules,
    read_rules,
    spans_in,
)


@dataclass
class Line:
    """One sentence of a file, with its rule or the reason why it has none."""

    number: int
    sentence: str
    rule: Rule | None = None
    error: str = ""
    can_match: bool = True


class BundleLanguage:
    """A bundle's names and rules. Its model is not loaded.

    Raises:
        LayaError: The manifest or its aliases are invalid.
    """

    def __init__(self, bundle: BundlePath) -> None:
        self._folder, self._settings = Folder(bundle), Settings.resolve()
        self._manifest, self._lists = read_manifest(self._folder), Lists(self._folder)
        self._fields = build_fields(self._manifest.features, self._folder, self._settings)
        self.rules: list[Rule] = []
        """Those that can be parsed. A mistake in one does not keep new ones from being written."""
        with (ignored := Problems()).collected():
            self.rules = read_rules(self._folder, self._manifest, self._settings.max_rules, ignored)
        self.vocabulary = Vocabulary(self._folder, self._manifest, self._fields, self.rules)

    def check_rules(self) -> None:
        """Raise `BundleError` if the bundle's own rules would not load."""
        Policy(self._folder, self._manifest, self._fields, self._settings)

    def read(self, text: str) -> list[Line]:
        """Read a sentence from each line that is not blank or a comment."""
        numbered = enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1)
        lines = [Line(n, sentence) for n, sentence in numbered if sentence[:1] not in "#"]
        known_names: list[str] = []
        # A sentence may read a variable or a flag that a later one defines.
        while known_names != list(self.vocabulary.terms):
            known_names = list(self.vocabulary.terms)
            for line in (line for line in lines if not line.rule):
                self._read_line(line, [*self.rules, *rules_of(lines)])
            rules = [*self.rules, *rules_of(lines)]
            self.vocabulary = Vocabulary(self._folder, self._manifest, self._fields, rules)
        self._give_names(lines)
        return lines

    def _read_line(self, line: Line, others: Sequence[Rule]) -> None:
        try:
            rule, missing_name = read_sentence(line.sentence, self.vocabulary)
            line.rule, line.can_match = self._compiled(rule, missing_name, others)
            line.error = ""
            if not (line.can_match or rule.name):  # `to-text` gives every rule its name
                line.rule, line.error = (
                    None,
                    f"read as {formatter.condition(rule.when)}, it can never match",
                )
        except (Refusal, RuleError) as error:
            line.error = str(error)
        except BundleError as error:
            line.error = re.sub(r"^:1(: (rule|gate) \w+|:\d+): ", "", error.message)

    def _compiled(self, rule: Rule, missing_name: str, others: Sequence[Rule]) -> tuple[Rule, bool]:
        """Check a rule as a load would, and give it `if_missing` if it needs one."""
        draft = replace(rule, name="new", if_missing=rule.if_missing or "skip")
        [draft] = parse_rules(formatter.block(draft), "", 1)
        check_effects(draft, self._manifest)
        # Of the other rules, only the names that they define matter.
        always = constant(True)
        defining = [
            Rule("", r.place, always, sets=r.sets, flags=r.flags)
            for r in others
            if (r.sets or r.flags) and not r.is_gate
        ]
        spans = spans_in(set(draft.when.names()), self._manifest.windowed_features, self._fields)
        # A test of a live list can match whatever its file holds. Its slot is never read here.
        live = LiveSlots.of([draft], self._manifest.live_lists, first=2**20)
        compiler = Compiler(
            self._fields, self._lists, self._settings.max_condition_depth, spans, live
        )
        conditions = compiler.rules(defining + [draft] * (not draft.is_gate))
        conditions += compiler.gates([draft], self._manifest.model) if draft.is_gate else []
        unknown_if = compiler.unknown_if(draft.when)
        if missing_name and unknown_if - {missing_name}:
            raise Refusal(
                f'{min(unknown_if - {missing_name})} can be missing too; write "if a value is'
                ' missing"'
            )
        if_missing = rule.if_missing or ("skip" if unknown_if else None)
        return replace(rule, if_missing=if_missing), bool(conditions[-1].terms)

    def _give_names(self, lines: Sequence[Line]) -> None:
        """Name each rule for its effect and its first feature, unless its sentence has a name."""
        chosen: set[str] = set()
        for line in lines:
            if (name := line.rule.name if line.rule else "") and name in chosen:
                line.rule, line.error = None, f"an earlier sentence has the name {name!r}"
            chosen.add(name)
        taken = chosen | {rule.name for rule in self.rules}
        for line in lines:
            if (rule := line.rule) and not rule.name:
                effect = formatter.effects(rule).split(",")[0].removeprefix("force ")
                subject = next(rule.when.names(), "always")
                name = stem = "_".join(re.findall(r"\w+", f"{subject} {effect}"))[:60]
                for number in range(2, len(taken) + 2):
                    name = f"{stem}_{number}" if name in taken else name
                taken.add(name)
                line.rule = replace(rule, name=name)


def rules_of(lines: Iterable[Line]) -> list[Rule]:
    return [line.rule for line in lines if line.rule]
