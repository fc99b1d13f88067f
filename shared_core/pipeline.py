"""One loaded bundle: its stages, and the way of a batch through them."""

import copy
from functools import cached_property, partial
from time import perf_counter
from typing import Any, Self

from shared_core import cpus
from shared_core.arbiter.arbiter import Arbiter
from shared_core.arbiter.report import Reporter
from shared_core.arrays import Matrix
from shared_core.batch import Batch, Shape
from shared_core.bundle import provenance
from shared_core.bundle.digest import digest_of
from shared_core.bundle.folder import BundlePath, Folder
from shared_core.bundle.manifest import CacheSection
from shared_core.bundle.question import read_question
from shared_core.bundle.reading import read_manifest
from shared_core.bundle.statistics import read_statistics
from shared_core.cache.opening import Memory, behind, open_cache
from shared_core.cache.seam import Subject
from shared_core.ladder.ladder import Ladder
from shared_core.ladder.self_test import SelfTest
from shared_core.models.loading import open_model
from shared_core.monitor.drift import Baseline
from shared_core.monitor.meter import Meter
from shared_core.monitor.recorder import Recorder
from shared_core.parse.layout import lay_out
from shared_core.parse.parser import Parser
from shared_core.profiles import with_profile
from shared_core.rules.compiler import SIGNALS
from shared_core.rules.policy import Policy
from shared_core.settings import ANY_TIME, Settings
from shared_core.surroundings import Surroundings
from shared_core.trace.entries import Tracer
from shared_core.trace.writer import Writer
from shared_core.windows.stage import Given, Windows
from shared_core.windows.store import MemoryStore

EXAMPLES = 16


class Pipeline:
    """Never changed once built, so a reload is one assignment and no batch mixes two versions."""

    def __init__(
        self,
        path: BundlePath,
        settings: Settings,
        kept: Memory | None = None,
        around: Surroundings | None = None,
        for_audit: bool = False,
    ) -> None:
        """With nothing `around` it, as for a tool, it counts windows by itself, at any times.

        `for_audit` takes the times and rules that an earlier release took, and this one refuses.
        """
        if settings.pin_cores:
            cpus.pin(settings)
        folder = Folder(path)
        self.root, self.files = folder.root, folder.used
        self.manifest = manifest = read_manifest(folder)
        self.statistics = read_statistics(folder)
        is_python = manifest.model.path is None
        self.fields = fields = lay_out(manifest.record_features, folder, settings, is_python)
        for field in fields if for_audit else ():
            field.take_anything()
        self.policy = policy = Policy(folder, manifest, fields, settings)
        self.width = len(manifest.model.classes)
        self.shape = Shape(
            slots=sum(field.width for field in fields),
            actions=len(manifest.all_actions),
            classes=self.width,
            rule_words=policy.program.words,
            gate_words=policy.gate_program.words,
            signals=len(SIGNALS) + self.width if policy.gates else 0,
            registers=max(policy.program.registers, policy.gate_program.registers),
            counts=len(policy.spans),
        )
        self.parser = Parser(fields, self.shape, settings)

        self_test = SelfTest(folder, self.parser)
        examples = self_test.examples(EXAMPLES) or self.parser.examples(EXAMPLES)
        self.question = read_question(folder, manifest.model)
        model = open_model(folder, manifest.model, self.question, fields, examples, settings)
        tuned = with_profile(settings, folder.root, model.digest)
        self.ladder = Ladder(manifest, model, examples, self_test, tuned)
        self.model_digest, self.is_pinned = model.digest, model.is_pinned
        self.arbiter = Arbiter(manifest, self.policy, self.ladder.ends_in_rules)
        self.subject = Subject(
            digest_of(manifest.version, model.digest),
            model.slots,
            manifest.model,
            manifest.all_actions,
            self.arbiter.judge,
            partial(_space, folder, manifest, fields, settings),
            "" if manifest.cache.encoder else digest_of(manifest.record_features),
        )
        kept = kept if model.is_pinned else None
        self.cache, self.memory = open_cache(manifest.cache, self.subject, kept)
        if around and around.redis and settings.share_cache and self.memory and model.is_pinned:
            ttl = settings.redis_ttl_seconds
            self.cache = behind(self.cache, around.redis, manifest.cache, self.subject, ttl)
        self.windows: Windows | Given | None = self._windows(settings, around)

        self.leaves = provenance.of_manifest(manifest) | {"model and its inputs": model.digest}
        self.leaves |= {f"files of {field.name}": field.digest for field in fields if field.digest}
        self.leaves |= provenance.of_files(manifest, folder) | policy.leaves()
        self.digest = provenance.root(self.leaves)
        self.reporter = Reporter(manifest, self.policy, self.digest)
        self.recorder = self._recorder(settings, around.trace if around else None)
        self.spares: list[Batch] = []
        """Batches of one row that no call is using: making one costs as much as deciding it."""

    def with_cache(self, section: CacheSection) -> Self:
        """The same bundle with another cache, empty."""
        other = copy.copy(self)
        vars(other).pop("aside", None)
        other.cache, other.memory = open_cache(section, self.subject)
        return other

    @cached_property
    def aside(self) -> Self:
        """The same bundle with no cache, whose decisions leave no mark on this one."""
        other = self.with_cache(CacheSection(mode="off"))
        other.ladder, other.windows = self.ladder.aside(), self.windows and self.windows.looking()
        return other

    def given(self, counts: Matrix) -> Self:
        """As `aside`, for records whose windows' totals are known."""
        other = copy.copy(self.aside)
        other.windows = Given(counts)
        vars(other).pop("aside", None)
        return other

    def decide(self, batch: Batch) -> None:
        """Take a parsed batch through the stages. Whoever serves it then has it recorded."""
        batch.model_seconds, started = 0.0, perf_counter()
        if self.windows:
            self.windows.count(batch)
        open_rows, ruled = self.policy.apply(batch), perf_counter()
        self.cache.fill(batch, open_rows, self.ladder.score)
        scored = perf_counter()
        self.arbiter.decide(batch)
        batch.moments = started, ruled, scored, perf_counter()

    def _windows(self, settings: Settings, around: Surroundings | None) -> Windows | None:
        store = around.windows if around else MemoryStore(settings.max_window_events)
        features = self.manifest.windowed_features
        skew = settings.max_skew_seconds if around else ANY_TIME
        windows = Windows(features, self.manifest.name, self.fields, self.policy, store, skew)
        self.parser.keep_timely(windows.times if around else ())
        return windows if self.policy.spans else None

    def _recorder(self, settings: Settings, trace: Writer | None) -> Recorder:
        manifest, fields, tracer = self.manifest, self.fields, None
        if trace:
            tracer = Tracer(trace, manifest, fields, self.reporter, self.subject, self.model_digest)
        baseline = Baseline(self.statistics, manifest, fields) if self.statistics else None
        return Recorder(Meter(manifest, self.policy, settings), baseline, tracer, settings)


def _space(*arguments: Any) -> Any:
    from shared_core.cache.similar.features import space_of  # its kernels take a while to load

    return space_of(*arguments)
