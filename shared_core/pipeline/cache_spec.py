"""Describing a bundle's model and features to the cache."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from shared_core.api.settings import Settings
from shared_core.bundle.digest import digest_of
from shared_core.bundle.folder import Folder
from shared_core.bundle.manifest import Manifest
from shared_core.stages.arbiter.arbiter import Arbiter
from shared_core.stages.cache.base import CacheSpec
from shared_core.stages.cache.inputs import ComparedFields
from shared_core.stages.ladder.base import Model
from shared_core.stages.parse.fields import Field
from shared_core.stages.rules.policy import Policy

if TYPE_CHECKING:
    from shared_core.stages.cache.learned.features import FeatureHasher
    from shared_core.stages.cache.similar.space import Space


def describe_cache(
    folder: Folder,
    manifest: Manifest,
    fields: Sequence[Field],
    policy: Policy,
    model: Model,
    arbiter: Arbiter,
    settings: Settings,
) -> CacheSpec:
    """Return what any kind of cache needs to know of a bundle."""
    section, key = manifest.cache, digest_of(manifest.version, model.digest)
    has_gate_actions = any(gate.force or gate.at_least for gate in policy.gates)
    compared = partial(ComparedFields.of, manifest, fields, has_gate_actions)

    # These import their kernels when called, because they are slow to load and seldom needed.
    def space(random: np.random.Generator) -> "Space":
        from shared_core.models.sentences import SentenceEncoder
        from shared_core.stages.cache.similar.features import space_of

        load_encoder = partial(SentenceEncoder, folder, settings=settings)
        slots = sum(field.width for field in fields)
        return space_of(folder, section, compared(), slots, load_encoder, random)

    def hasher() -> "FeatureHasher":
        from shared_core.stages.cache.learned.features import FeatureHasher

        return FeatureHasher.of(compared())

    exact_features = [field.feature for field in fields if field.feature.match == "exact"]
    return CacheSpec(
        key=key,
        slots=model.slots,
        model=manifest.model,
        actions=manifest.all_actions,
        choose_actions=arbiter.choose_actions,
        space=space,
        hasher=hasher,
        space_key="" if section.encoder else digest_of([field.feature for field in fields]),
        # Without the version if possible, so that examples from `pack` outlive a change of rules.
        student_key=digest_of(model.digest if model.is_pinned else key, exact_features),
        taught=folder.path(section.student) if section.student else None,
    )
