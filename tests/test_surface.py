"""All that users may rely on. A line of `samples/surface.txt` may be added, and never changed."""

import importlib
import inspect
import os
import re
import subprocess
from pathlib import Path

import msgspec.inspect
import typer.main

from laya_plugins.cli import SUMMARIES, app
from shared_core.api.options import RequestOptions
from shared_core.api.rungs import RUNGS
from shared_core.api.settings import Settings
from shared_core.bundle.manifest import Manifest
from shared_core.monitor.catalogue import METRICS
from shared_core.protocol import http, open_inference
from tests.platforms.servers import PROGRAM, ROOT

PINNED = Path(__file__).parent / "samples/surface.txt"
PACKAGES = ("laya_plugins", "ray_deployment", "bento_service", "triton_backend")


def arguments(function):
    names, has_star = [], False
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and not has_star:
            names.append("*")
        has_star |= parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        names += [stars + parameter.name] * (
            parameter.name not in ("self", "cls") and parameter.name[0] != "_"
        )
    return f"({', '.join(names)})"


def python():
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            yield path + (arguments(value) if inspect.isfunction(value) else "")
            value = getattr(value, "func_or_class", value)  # a deployment's
            ours = [
                c
                for c in getattr(value, "__mro__", ())
                if c.__module__.startswith((*PACKAGES, "shared_core"))
            ]
            for member, attribute in {
                k: v for c in reversed(ours) for k, v in vars(c).items()
            }.items():
                attribute = getattr(attribute, "__func__", attribute)
                if member == "__init__" or not member.startswith("_"):
                    signature = arguments(attribute) if inspect.isfunction(attribute) else ""
                    yield f"{path}.{member}{signature}"


def commands(command, path):
    yield path
    for parameter in command.params:
        flag = parameter.opts[0]
        yield f"{path} {flag if flag.startswith('-') else parameter.name.upper()}"
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def keys(shape, path):
    if isinstance(shape, msgspec.inspect.StructType):
        path += f"[{shape.tag}]" if shape.tag else ""
        for field in shape.fields:
            yield f"{path}.{field.name}"
            yield from keys(field.type, f"{path}.{field.name}")
    for inner in [*getattr(shape, "types", ()), *filter(None, [getattr(shape, "item_type", None)])]:
        yield from keys(inner, path)


def surface():
    yield from python()
    yield from commands(typer.main.get_command(app), "laya-plugins")
    yield from keys(msgspec.inspect.type_info(Manifest), "manifest")
    yield from (f"rung {name}" for name in RUNGS)
    yield from (f"setting {name}" for name in Settings.__struct_fields__)
    yield from (
        f"metric {name} {' '.join(metric.labels)}".strip() for name, metric in METRICS.items()
    )
    yield from (f"{route.method} {path}" for path, route in http.ROUTES.items())
    yield from (
        f"grpc {name}"
        for name in (*open_inference.METHODS, *open_inference.OUTPUTS, *RequestOptions._fields)
    )


def test_the_surface_is_as_it_is_pinned():
    assert sorted(surface()) == PINNED.read_text().splitlines()


def test_each_key_and_metric_is_in_the_docs():
    docs = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    names = {key.rpartition(".")[2] for key in keys(msgspec.inspect.type_info(Manifest), "")}
    assert [
        name for name in [*names, *METRICS] if not re.search(rf"[`\[\n ]{name}(`| =|\])", docs)
    ] == []


def test_help_lists_every_command_once():
    listed = [name for summaries in SUMMARIES.values() for name in summaries]
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)


def test_help_fits_one_screen():
    text = subprocess.check_output(
        [PROGRAM, "--help"], env=os.environ | {"COLUMNS": "80"}, text=True
    )
    assert len(text.splitlines()) <= 23
    assert "..." not in text.partition("Commands")[2]


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
