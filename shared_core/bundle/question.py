"""A typed question for a checkpoint of the `laya` model, in one spelling."""

import json
from typing import Annotated, Any, Literal, Self

import msgspec

from shared_core.api.errors import BundleError
from shared_core.bundle.folder import MANIFEST, Folder
from shared_core.bundle.manifest import ModelSection

UNSAID = {
    "choice": "Which option fits best?",
    "score": "Which level fits best?",
    "noul": "Does the statement hold?",
}
"""The official client may leave the instructions out, and the model needs some."""

Content = str | dict[str, Any] | list[Any]
Order = Annotated[list[int], msgspec.Meta(max_length=10_000)]


class Question(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    type: Literal["choice", "score", "noul"]
    instructions: Content | None = None
    criteria: dict[str, Any] | list[Any] | None = None
    labels: dict[str, str] | None = None
    option_order: Order | None = None

    @classmethod
    def of(cls, given: object) -> Self:
        """Spellings that the model reads alike come out equal. Raises `ValueError`."""
        own = msgspec.convert(given, cls)
        criteria = own.criteria
        if own.type == "choice" and isinstance(criteria, list):
            names = {str(name) for name in criteria if isinstance(name, str | int | float)}
            if len(names) < len(criteria):
                raise ValueError("a list of options needs a different name for each, as a string")
            criteria = dict.fromkeys(map(str, criteria))
        if own.type == "choice" and isinstance(criteria, dict):
            criteria = {label: None if text == "" else text for label, text in criteria.items()}
        elif own.type == "noul" and isinstance(criteria, dict):
            described = (pair for pair in criteria.items() if pair[1] not in (None, ""))
            criteria = dict(sorted((k.lower(), text) for k, text in described)) or None
        elif not (isinstance(criteria, list) if own.type == "score" else own.type == "noul"):
            kind = "a list of its levels" if own.type == "score" else "an object of its options"
            raise ValueError(f"a {own.type} question needs `criteria`: {kind}")
        labels = own.labels and dict(sorted(own.labels.items()))
        return cls(own.type, own.instructions or None, criteria, labels, own.option_order)

    @property
    def options(self) -> tuple[str, ...]:
        if self.type == "noul":
            return "false", "true"
        criteria = self.criteria or ()
        return tuple(map(str, criteria if self.type == "choice" else range(len(criteria))))

    @property
    def text(self) -> str:
        """Equal for two questions only if the model reads the same: the options' order counts."""
        return json.dumps(msgspec.to_builtins(self), ensure_ascii=False)

    def for_upstream(self) -> dict[str, Any]:
        return {"instructions": UNSAID[self.type], **msgspec.to_builtins(self)}


def read_question(folder: Folder, section: ModelSection) -> Question | None:
    if not section.question:
        return None
    try:
        question = Question.of(json.loads(folder.text(section.question)))
    except (ValueError, TypeError, RecursionError) as error:
        raise BundleError(f"{section.question} is not a question: {error}") from None
    if (question.options, section.kind, section.scores) != (
        section.classes,
        "classes",
        "probabilities",
    ):
        raise BundleError(
            f"{MANIFEST}: model.classes must be the question's options, {list(question.options)}, "
            "with no `kind` or `scores`"
        )
    return question
