"""`laya.toml` as typed, frozen data. `docs/bundles.md` describes each key."""

from typing import Annotated, Literal

from msgspec import Meta

from shared_core.api.errors import suggest
from shared_core.bundle.features import (
    AboveZero,
    Feature,
    Finite,
    IfMissing,
    Name,
    Section,
    Text,
    Windowed,
    WindowedFeature,
    check_unique,
)

FORMAT = 1
MAX_DOTS = 200
"""The most dots in a name or key. Each is a level of nesting."""

Names = Annotated[tuple[Name, ...], Meta(min_length=1)]
Share = Annotated[float, Meta(ge=0, le=1)]
Kind = Literal["classes", "labels", "scores"]
Dtype = Literal["float64", "float32", "int64", "bool", "category", "object"]


class Band(Section, frozen=True, kw_only=True):
    """A range of a score, and the action that it gives."""

    action: Name
    below: Finite | None = None
    score: Name | None = None


class ModelSection(Section, frozen=True, kw_only=True):
    path: Name | None = None
    kind: Kind = "classes"
    classes: Names = ("score",)
    trained_as: tuple[Name, ...] = ()
    scores: Literal["probabilities", "logits"] = "probabilities"
    thresholds: Share | dict[Name, Share] = 0.5
    threshold: Share | None = None
    """For a model with two classes, the probability at or above which the second class wins."""
    bands: tuple[Band, ...] = ()
    input: Name | None = None
    output: Name | None = None
    question: Name | None = None
    factory: Name | None = None
    files: tuple[Name, ...] = ()
    dtypes: dict[Name, Dtype] = {}  # noqa: RUF012 (msgspec copies it)
    """The types of a Python model's columns.

    If any are set, the model receives a DataFrame, unless `input` names another form.
    """

    @property
    def output_actions(self) -> tuple[str, ...]:
        """The actions that the model's output can give, without any rule or gate."""
        bands = tuple(dict.fromkeys(band.action for band in self.bands))
        return bands if self.kind == "scores" else self.classes

    @property
    def picks_one(self) -> bool:
        """Whether every record must get an action."""
        return self.kind == "classes" or bool(self.bands)

    @property
    def label_thresholds(self) -> list[float]:
        """The threshold of each label, in the order of `classes`."""
        thresholds = self.thresholds
        return [
            thresholds.get(name, 0.5) if isinstance(thresholds, dict) else thresholds
            for name in self.classes
        ]

    def __post_init__(self) -> None:
        check_unique("classes", self.classes)
        if len(self.trained_as) not in (0, len(self.classes)):
            raise ValueError("`trained_as` needs one name for each of `classes`")
        if self.question and not self.path:
            raise ValueError("a `question` is for a checkpoint; give its folder as `path`")
        if self.kind == "classes" and len(self.classes) < 2:
            raise ValueError("list two or more `classes`, in the order of the model's output")
        if self.path and (self.factory or self.files or self.dtypes):
            raise ValueError("`factory`, `files` and `dtypes` are for a model with no `path`")
        if self.threshold is not None and (self.kind, len(self.classes)) != ("classes", 2):
            raise ValueError("`threshold` is for two classes; for more, write a gate")
        if self.thresholds != 0.5 and self.kind != "labels":
            raise ValueError('`thresholds` is for `kind = "labels"`; two classes take `threshold`')
        if self.bands and self.kind != "scores":
            raise ValueError('`bands` is for `kind = "scores"`; for classes, write a gate')
        if self.bands and self.bands[-1].below is not None:
            raise ValueError("the last band covers all remaining scores; remove its `below`")
        if self.kind == "scores" and self.scores == "logits":
            raise ValueError('`kind = "scores"` returns raw scores; remove `scores = "logits"`')
        threshold_names = list(self.thresholds) if isinstance(self.thresholds, dict) else []
        for name in [*threshold_names, *(band.score for band in self.bands if band.score)]:
            if name not in self.classes:
                raise ValueError(f"a threshold or band names {name!r}, which is not in `classes`")


class RulesSection(Section, frozen=True, kw_only=True):
    path: Name


class Gate(Section, frozen=True, kw_only=True):
    when: Name
    action: Name | None = None
    flag: Name | None = None
    if_missing: IfMissing | None = None

    def __post_init__(self) -> None:
        if self.action is None and self.flag is None:
            raise ValueError("a gate needs an `action`, a `flag` or both")


class CacheSection(Section, frozen=True, kw_only=True):
    mode: Literal["off", "exact", "similar", "learned"] = "exact"
    size: Annotated[int, Meta(gt=0, le=1 << 30)] = 200_000
    max_bytes: Annotated[int, Meta(gt=0)] | None = None
    ttl_seconds: AboveZero | None = None
    bypass: Literal["auto", "never"] = "auto"
    max_disagreement: Share | Literal["off"] = 0.001
    max_action_loss: Share = 0.05
    never_reuse: tuple[Name, ...] = ()
    similarity_threshold: Share | None = None
    reuse_threshold: Share | None = None
    min_observations: Annotated[int, Meta(ge=1, le=32)] | None = None
    seed: Annotated[int, Meta(ge=0)] | None = None
    encoder: Name | None = None
    tokenizer: Name | None = None
    student: Name | None = None
    """A file of examples from which the student starts."""

    def __post_init__(self) -> None:
        if self.mode == "learned" and self.max_disagreement == "off":
            raise ValueError("learned hits need a budget; give `max_disagreement` a number")
        for key in ("ttl_seconds", "min_observations", "encoder"):
            if self.mode == "learned" and getattr(self, key):
                raise ValueError(f'`{key}` does not apply to mode "learned"; remove it')
        if bool(self.encoder) != bool(self.tokenizer):
            raise ValueError("`encoder` and `tokenizer` go together; give both")


class Manifest(Section, frozen=True, kw_only=True):
    format: int
    name: Name
    version: Name
    model: ModelSection
    features: Annotated[tuple[Feature | WindowedFeature, ...], Meta(min_length=1)]
    actions: Names | None = None
    fallback_actions: tuple[Name, ...] = ()
    severity: tuple[Name, ...] = ()
    """The actions from the mildest to the most severe, for `at_least`."""
    aliases: dict[Name, Name | Names] = {}  # noqa: RUF012 (msgspec copies it)
    """Other words for a name, which only the sentences of `rules from-text` and `to-text` use."""
    reasons: dict[Name, Name | Names] = {}  # noqa: RUF012 (msgspec copies it)
    """Maps the wording of a reason to the features whose contributions it adds up."""
    live_lists: tuple[Name, ...] = ()
    """The lists that also take entries at run time."""
    rules: RulesSection | None = None
    gate: tuple[Gate, ...] = ()
    cache: CacheSection = CacheSection()

    @property
    def record_features(self) -> list[Feature]:
        """The features that are fields of a record: all except the windowed ones."""
        return [feature for feature in self.features if not isinstance(feature, Windowed)]

    @property
    def model_features(self) -> list[Feature | WindowedFeature]:
        """The model's inputs, in order."""
        return [feature for feature in self.features if feature.in_model]

    @property
    def windowed_features(self) -> list[Windowed]:
        """The aggregates of recent records."""
        return [feature for feature in self.features if isinstance(feature, Windowed)]

    @property
    def all_actions(self) -> tuple[str, ...]:
        """Every action that the bundle can give: `actions`, or by default those of the model."""
        return self.actions or self.model.output_actions

    @property
    def reason_wordings(self) -> dict[str, str]:
        """The wording of each feature that `reasons` names."""
        return dict(self._worded_features())

    def _worded_features(self) -> list[tuple[str, str]]:
        return [
            (name, wording)
            for wording, names in self.reasons.items()
            for name in ([names] if isinstance(names, str) else names)
        ]

    def _check_companions(self) -> None:
        texts = [f for f in self.features if isinstance(f, Text) and f.in_model]
        plain = [text.name for text in texts if not (text.tokenizer or text.vectorizer)]
        for text in texts:
            for name in (name for name in text.companions if name not in plain):
                raise ValueError(
                    f"text {text.name!r} is read with {name!r}, which must be a text of the model "
                    f"with no tokenizer of its own; {suggest(name, plain)}"
                )

    def __post_init__(self) -> None:
        if not self.name.isprintable() or self.name.startswith(".") or set(self.name) & set('/\\"'):
            raise ValueError(
                "name is used as a folder name, so it must be printable, "
                "with no slash, quote or leading dot"
            )
        check_unique("actions", self.all_actions)
        check_unique("features", (feature.name for feature in self.features))
        for index, feature in enumerate(self.features):
            if feature.name.count(".") > MAX_DOTS:
                raise ValueError(f"features[{index}].name has over {MAX_DOTS} dots; shorten it")
        self._check_companions()
        check_unique("reasons", (name for name, _ in self._worded_features()))
        names = [feature.name for feature in self.features]
        for name in self.reason_wordings.keys() - names:
            raise ValueError(
                f"reasons has {name!r}, which is not a feature; {suggest(name, names)}"
            )
        for name in (self.reasons.keys() & names) - self.reason_wordings.keys():
            raise ValueError(f"reasons: the wording {name!r} is another feature's name; change it")
        model_key = "model.bands" if self.model.kind == "scores" else "model.classes"
        references = [(model_key, name) for name in self.model.output_actions]
        references += [("fallback_actions", name) for name in self.fallback_actions]
        references += [(f"gate[{i}].action", g.action) for i, g in enumerate(self.gate) if g.action]
        references += [("cache.never_reuse", name) for name in self.cache.never_reuse]
        references += [("severity", name) for name in self.severity]
        check_unique("severity", self.severity)
        actions = set(self.all_actions)
        for key, name in references:
            if name not in actions:
                raise ValueError(f"{key} has {name!r}, which is not an action; add it to `actions`")
        if self.severity and (unranked := actions.difference(self.severity)):
            raise ValueError(f"severity lacks {min(unranked)!r}; list every action, mildest first")
