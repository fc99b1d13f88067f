import json
import socket
import subprocess
import sys

import pytest

from tests.bundles import constant
from tests.platforms.servers import PROGRAM


def run(*arguments, **options):
    return subprocess.run(
        [PROGRAM, *map(str, arguments)], capture_output=True, text=True, **options
    )


def test_decide_reports_bad_lines_and_decides_the_rest(bundle):
    result = run(
        "decide", bundle(), "-", input='{"amount": 1}\n\n{"amount": "x"}\n{"amount": 500}\n'
    )
    assert [json.loads(line)["action"] for line in result.stdout.splitlines()] == [
        "allow",
        None,
        "block",
    ]
    assert "[InvalidInput] line 3: field 'amount' is 'x'" in result.stderr
    assert result.returncode == 1


def test_a_bundle_error_is_printed_as_one_line(bundle):
    result = run("serve", bundle(rules="rule r { when: amont > 1 then: force block }"))
    assert (
        result.stderr
        == "[BundleError] rules.laya:1: rule r: unknown name 'amont'; did you mean 'amount'?\n"
    )
    assert result.returncode == 1


def test_a_port_in_use_is_reported_with_its_flag(bundle):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = run("serve", bundle(), "--http-port", listener.getsockname()[1])
    assert "Address already in use); change --http-port" in result.stderr


def test_exports_overwrite_nothing(bundle, tmp_path):
    from laya_plugins.deploy.export import bento, triton
    from laya_plugins.errors import UsageError
    from shared_core.api.settings import Settings

    first = triton.export(bundle(), tmp_path / "repo", Settings())
    config = first.parent / "config.pbtxt"
    config.write_text(edited := config.read_text() + "# mine\n")
    second = triton.export(bundle(version="v2"), tmp_path / "repo", Settings())
    assert ((first.name, second.name), config.read_text()) == (("1", "2"), edited)
    wider = bundle(onnx=constant(0.2, 0.3, 0.5), model={"classes": ["allow", "block", "review"]})
    with pytest.raises(UsageError, match=r"tensors \(probabilities\)"):
        triton.export(wider, tmp_path / "repo", Settings())
    with pytest.raises(UsageError, match="exists already"):
        bento.export(wider, tmp_path / "repo")
    assert sorted(path.name for path in first.parent.iterdir()) == ["1", "2", "config.pbtxt"]


@pytest.mark.parametrize(
    ("statement", "unwanted"),
    [
        ("from laya_plugins import Client, AsyncClient", {"numba", "onnxruntime", "onnx"}),
        ("from laya_plugins import Runtime", {"ray", "bentoml", "grpc"}),
        ("import laya_plugins.cli", {"numpy", "grpc"}),
    ],
)
def test_imports_stay_light(statement, unwanted):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{statement}; import sys; print(*sys.modules)"]
    )
    assert not unwanted & set(loaded.decode().split())


def test_a_missing_extra_names_its_install_command():
    hide = "import sys; sys.modules['ray'] = None; import ray_deployment"
    assert (
        b'pip install ".[ray]"'
        in subprocess.run([sys.executable, "-c", hide], capture_output=True).stderr
    )
