"""Loading a bundle's folder into a `Pipeline`."""

import contextlib
from collections.abc import Sequence

from shared_core.api.errors import BundleError
from shared_core.api.settings import ANY_TIME
from shared_core.audit.entries import Tracer
from shared_core.bundle import provenance
from shared_core.bundle.folder import BundlePath, Folder
from shared_core.bundle.manifest import Manifest
from shared_core.bundle.manifest_reader import read_manifest
from shared_core.bundle.question import read_question
from shared_core.bundle.statistics import read_statistics
from shared_core.models.factory import open_model
from shared_core.monitor.drift import Baseline
from shared_core.monitor.meter import Meter
from shared_core.monitor.recorder import Recorder
from shared_core.pipeline.cache_spec import describe_cache
from shared_core.pipeline.pipeline import LoadedBundle, Pipeline
from shared_core.pipeline.profiles import with_profile
from shared_core.pipeline.resources import SharedResources
from shared_core.pipeline.trace_details import TraceDetails
from shared_core.reasons.reasoner import Reasoner
from shared_core.reasons.sampled import typical_records
from shared_core.stages.arbiter.arbiter import Arbiter
from shared_core.stages.arbiter.report import Reporter
from shared_core.stages.cache.base import Cache, CacheSpec
from shared_core.stages.cache.factory import CacheState, open_cache, with_shared_tier
from shared_core.stages.columns import Shape
from shared_core.stages.ladder.base import Model
from shared_core.stages.ladder.ladder import Ladder
from shared_core.stages.ladder.self_test import SelfTest
from shared_core.stages.parse.fields import Field
from shared_core.stages.parse.layout import build_fields
from shared_core.stages.parse.parser import Parser
from shared_core.stages.rules.compiler import SIGNALS
from shared_core.stages.rules.live import check_live_lists
from shared_core.stages.rules.policy import Policy
from shared_core.stages.rules.spans import WindowSlots
from shared_core.stages.windows.factory import open_windows
from shared_core.stages.windows.stage import Windows

WARM_UP_RECORDS = 16


def build_pipeline(
    path: BundlePath,
    resources: SharedResources,
    *,
    previous_cache: CacheState | None = None,
    for_audit: bool = False,
) -> Pipeline:
    """Validate a bundle, compile its rules, and load and warm up its model.

    Args:
        path: The bundle's folder.
        resources: The settings and stores to use. Tools pass `SharedResources.offline(settings)`.
        previous_cache: On a reload, the old version's cache. It is kept if the model is the same.
        for_audit: Also accept the values that an earlier release accepted and this one refuses.

    Raises:
        BundleError: The bundle is invalid, or no rung can run its model with these settings.
    """
    settings, folder = resources.settings, Folder(path)
    manifest, statistics = read_manifest(folder), read_statistics(folder)
    is_python_model = manifest.model.path is None
    fields = build_fields(manifest.features, folder, settings, is_python_model)
    if for_audit:
        for field in fields:
            field.disable_strict_checks()
    policy = Policy(folder, manifest, fields, settings)
    parser = Parser(fields, batch_shape(manifest, policy), settings)
    windows = _windows(manifest, fields, policy, resources)
    check_live_lists(manifest, policy.live.slots if policy.live else None)

    self_test = SelfTest(folder, parser, fields)
    examples = self_test.examples(WARM_UP_RECORDS) or parser.examples(WARM_UP_RECORDS)
    question = read_question(folder, manifest.model)
    model = open_model(folder, manifest.model, question, fields, examples, settings)
    tuned_settings = with_profile(settings, folder.root, model.digest)
    ladder = Ladder(manifest, model, examples, self_test, tuned_settings)
    arbiter = Arbiter(manifest, policy, ladder.ends_in_rules)

    cache_spec = describe_cache(folder, manifest, fields, policy, model, arbiter, settings)
    cache, cache_state = _cache(manifest, cache_spec, model, resources, previous_cache)
    if windows and resources.checks_record_times:
        parser.check_times_of(windows.times)
        windows.late_after = settings.max_skew_seconds if settings.late_records == "flag" else None

    reasoner = Reasoner(
        folder, manifest, fields, ladder, typical_records(examples, fields, statistics)
    )
    if settings.allow_explain:
        with contextlib.suppress(BundleError):  # a request that asks for reasons gets this error
            reasoner.load()

    leaves = _leaves(folder, manifest, fields, policy, model)
    bundle = LoadedBundle(
        root=folder.root,
        files=folder.used,
        manifest=manifest,
        statistics=statistics,
        question=question,
        leaves=leaves,
        digest=provenance.root(leaves),
        model_digest=model.digest,
        is_pinned=model.is_pinned,
    )
    reporter = Reporter(manifest, policy, bundle.digest)
    tracer = None
    if trace := resources.trace:
        details = TraceDetails(manifest, reasoner, ladder, windows, policy.live, settings)
        in_record = [field for field in fields if not field.is_window]
        tracer = Tracer(
            trace,
            manifest,
            in_record,
            parser.shape,
            reporter,
            cache_spec,
            model.digest,
            details.add,
        )
    baseline = Baseline(statistics, manifest, fields) if statistics else None
    meter = Meter(manifest, policy, parser.shape, settings)
    return Pipeline(
        bundle=bundle,
        parser=parser,
        all_fields=fields,
        windows=windows,
        live=policy.live,
        policy=policy,
        cache=cache,
        cache_spec=cache_spec,
        cache_state=cache_state,
        ladder=ladder,
        arbiter=arbiter,
        reporter=reporter,
        reasoner=reasoner,
        recorder=Recorder(meter, baseline, tracer, settings),
        count_tokens=getattr(model, "count_tokens", None),
    ).fuse()


def batch_shape(manifest: Manifest, policy: Policy) -> Shape:
    """Return the widths of a batch's columns."""
    classes = len(manifest.model.classes)
    windows = WindowSlots.after(policy.spans) if policy.spans else None
    return Shape(
        slots=policy.slots,
        actions=len(manifest.all_actions),
        classes=classes,
        rule_words=policy.program.words,
        gate_words=policy.gate_program.words,
        signals=len(SIGNALS) + classes + policy.reads_truncated if policy.gates else 0,
        registers=max(policy.program.registers, policy.gate_program.registers),
        counts=windows.counts if windows else slice(0),
    )


def _cache(
    manifest: Manifest,
    spec: CacheSpec,
    model: Model,
    resources: SharedResources,
    previous: CacheState | None,
) -> tuple[Cache, CacheState | None]:
    """Open the cache. Only a pinned model reuses scores from an earlier version or from Redis."""
    settings = resources.settings
    cache, state = open_cache(manifest.cache, spec, previous if model.is_pinned else None)
    if resources.redis and settings.share_cache and state and model.is_pinned:
        ttl = settings.redis_ttl_seconds
        cache = with_shared_tier(cache, resources.redis, manifest.cache, spec, ttl)
    return cache, state


def _windows(
    manifest: Manifest, fields: Sequence[Field], policy: Policy, resources: SharedResources
) -> Windows | None:
    settings = resources.settings
    return open_windows(
        manifest.name,
        manifest.windowed_features,
        policy.spans,
        fields,
        manifest.all_actions,
        policy.lists,
        resources.window_store,
        settings.max_skew_seconds if resources.checks_record_times else ANY_TIME,
        settings.max_condition_depth,
    )


def _leaves(
    folder: Folder, manifest: Manifest, fields: Sequence[Field], policy: Policy, model: Model
) -> dict[str, str]:
    """Collect the Merkle leaves. Their names enter the bundle's digest, so must never change."""
    leaves = provenance.of_manifest(manifest) | {"model and its inputs": model.digest}
    leaves |= {f"files of {field.name}": field.digest for field in fields if field.digest}
    return leaves | provenance.of_files(manifest, folder) | policy.leaves()
