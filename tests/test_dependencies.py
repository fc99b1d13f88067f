"""Each library that the source imports is declared, and not merely brought in by another."""

import sys
import tomllib
from importlib.metadata import packages_distributions

import grimp
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.platforms.servers import ROOT

NOT_OURS_TO_INSTALL = {
    "triton_python_backend_utils",  # part of the Triton server
    "compression",  # in the standard library from Python 3.14
    # Imported only to read a model that the user made with them:
    *("catboost", "lightgbm", "xgboost", "skops", "sentence_transformers", "transformers"),
}


def test_every_import_is_declared():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, packages = config["project"], config["tool"]["mypy"]["packages"]
    lists = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = {canonicalize_name(Requirement(line).name) for lines in lists for line in lines}

    graph = grimp.build_graph(*packages, include_external_packages=True, cache_dir=None)
    imported = {module.partition(".")[0] for module in graph.modules}
    imported -= {*packages, *sys.stdlib_module_names, *NOT_OURS_TO_INSTALL}
    providers = packages_distributions()
    assert "numpy" in imported
    assert not [
        name
        for name in imported
        if not declared & set(map(canonicalize_name, providers.get(name, [name])))
    ]
