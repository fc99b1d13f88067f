"""For tools: reading and writing the files of a bundle. It does not import NumPy."""

from shared_core.bundle import archive, provenance, self_test, statistics
from shared_core.bundle.digest import digest_of
from shared_core.bundle.features import Text
from shared_core.bundle.folder import MANIFEST, NOT_COPIED, BundlePath, Folder
from shared_core.bundle.manifest import CacheSection, Kind, Manifest, ModelSection
from shared_core.bundle.manifest_reader import read_manifest
from shared_core.bundle.question import Question
from shared_core.bundle.self_test import KnownAnswers
from shared_core.bundle.statistics import FeatureStatistics, Statistics, read_statistics

__all__ = [
    "MANIFEST",
    "NOT_COPIED",
    "BundlePath",
    "CacheSection",
    "FeatureStatistics",
    "Folder",
    "Kind",
    "KnownAnswers",
    "Manifest",
    "ModelSection",
    "Question",
    "Statistics",
    "Text",
    "archive",
    "digest_of",
    "provenance",
    "read_manifest",
    "read_statistics",
    "self_test",
    "statistics",
]
