"""A typed question for a checkpoint of the `laya` model, in canonical form."""

import json
from typing import Annotated, Any, Literal, Self

import msgspec

from shared_core.api.errors import BundleError
from shared_core.bundle.folder import MANIFEST, Folder
from shared_core.bundle.manifest import ModelSection

DEFAULT_INSTRUCTIONS = {
    "choice": "Which option fits best?",
    "score": "Which level fits best?",
    "noul": "Does the statement hold?",
}
"""The official client may omit the instructions, but the model needs some."""

Content = str | dict[str, Any] | list[Any]
Order = Annotated[list[int], msgspec.Meta(max_length=10_000)]


class Question(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A choice between options, a score on a scale of levels, or true or false ("noul")."""

    type: Literal["choice", "score", "noul"]
    instructions: Content | None = None
    criteria: dict[str, Any] | list[Any] | None = None
    labels: dict[str, str] | None = None
    option_order: Order | None = None

    @classmethod
    def of(cls, data: object) -> Self:
        """Validate a question and normalise it, so that equivalent questions compare equal.

        Raises:
            ValueError: `data` is not a valid question.
        """
        question = msgspec.convert(data, cls)
        criteria = question.criteria
        if question.type == "choice" and isinstance(criteria, list):
            names = {str(name) for name in criteria if isinstance(name, str | int | float)}
            if len(names) < len(criteria):
                raise ValueError("a list of options needs a different name for each, as a string")
            criteria = dict.fromkeys(map(str, criteria))
        if question.type == "choice" and isinstance(criteria, dict):
            criteria = {label: None if text == "" else text for label, text in criteria.items()}
        elif question.type == "noul" and isinstance(criteria, dict):
            described = (pair for pair in criteria.items() if pair[1] not in (None, ""))
            criteria = dict(sorted((k.lower(), text) for k, text in described)) or None
        elif not (
            isinstance(criteria, list) if question.type == "score" else question.type == "noul"
        ):
            expected = (
                "a list of its levels" if question.type == "score" else "an object of its options"
            )
            raise ValueError(f"a {question.type} question needs `criteria`: {expected}")
        labels = question.labels and dict(sorted(question.labels.items()))
        return cls(
            question.type, question.instructions or None, criteria, labels, question.option_order
        )

    @property
    def options(self) -> tuple[str, ...]:
        """The possible answers, in the order of the model's output."""
        if self.type == "noul":
            return "false", "true"
        criteria = self.criteria or ()
        return tuple(map(str, criteria if self.type == "choice" else range(len(criteria))))

    @property
    def text(self) -> str:
        """The question as JSON. Two texts are equal only if the model reads the same input.

        The order of the options is part of that input.
        """
        return json.dumps(msgspec.to_builtins(self), ensure_ascii=False)

    def for_upstream(self) -> dict[str, Any]:
        """Return the question for the `laya` package, with default instructions if it has none."""
        return {"instructions": DEFAULT_INSTRUCTIONS[self.type], **msgspec.to_builtins(self)}


def read_question(folder: Folder, section: ModelSection) -> Question | None:
    """Read the bundle's question, or return None if it has none.

    Raises:
        BundleError: The question is invalid, or does not match the manifest's `[model]` table.
    """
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
