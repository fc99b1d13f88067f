import asyncio
import dataclasses
import os
import re
import shutil
import subprocess
import sys
from collections import Counter

import aiohttp
import httpx
from bentoml._internal.marshal.dispatcher import Optimizer

from laya_plugins import Client, Runtime
from laya_plugins.deploy.serve import bento
from laya_plugins.deploy.serve.plan import Plan
from laya_plugins.deploy.serve.server import launch
from tests import bundles
from tests.bundles import essence
from tests.platforms.servers import EXAMPLES, PROGRAM, ROOT
from tests.programs import need_program


def test_none_of_5000_calls_through_depends_is_lost(phishing):
    folder, records = phishing
    pages = [records[n % 500] | {"url": "https://example.com/"} for n in range(5000)]
    pages[77] = {"url": "https://example.com/"}

    def platform(plan, scratch):
        shutil.copytree(EXAMPLES, scratch, dirs_exist_ok=True)
        shutil.copytree(folder, scratch / "phishing")
        return bento.command(plan, scratch, "bento_depends:Checker")

    async def send(url):
        slots = asyncio.Semaphore(16)

        async def call(page):
            async with slots, session.post(f"{url}/check", json={"page": page}) as response:
                return await response.json()

        async with aiohttp.ClientSession(raise_for_status=True) as session:
            return await asyncio.gather(*map(call, pages))

    with launch(platform, Plan.on_loopback()) as server:
        answers = asyncio.run(send(server.url))
    enriched = [page | {"https": 1, "ip_in_url": False} for page in pages]
    assert [a["action"] for a in answers] == Runtime.load(folder).decide_many(
        enriched, "keep"
    ).actions
    assert answers[77]["error"].startswith("[InvalidInput] field 'empty_server_form_handler'")
    assert max(Counter(a["id"].rpartition("-")[0] for a in answers).values()) > 1


def test_bentomls_batcher_still_has_the_wait_that_the_runner_turns_off():
    assert "wait" in vars(Optimizer(1.0))


def test_an_exported_bento_serves_from_another_folder(phishing, tmp_path):
    folder, records = phishing
    project, store = tmp_path / "project", {"BENTOML_HOME": str(tmp_path / "store")}
    subprocess.run([PROGRAM, "export", "bento", folder, project], check=True)
    environment = os.environ | store | {"BENTOML_DO_NOT_TRACK": "True"}
    subprocess.run(
        [sys.executable, "-m", "bentoml", "build"], cwd=project, env=environment, check=True
    )
    shutil.rmtree(project)
    [built] = (tmp_path / "store").glob("bentos/phishing/*/bento.yaml")
    [wheel] = built.parent.rglob("laya_plugins-*.whl")
    need_program("uv")
    install = "uv pip install --dry-run --reinstall --no-deps -r ../env/python/requirements.txt"
    planned = subprocess.check_output(
        [*install.split(), "--python", sys.executable],
        cwd=built.parent / "src",
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert wheel.name in planned, "the image's own command must choose our wheel"

    def platform(plan, scratch):
        command = bento.command(plan, scratch, "phishing:latest")
        return dataclasses.replace(command, environment={**command.environment, **store})

    with (
        launch(platform, Plan.on_loopback()) as server,
        Client(server.address, "phishing") as client,
    ):
        assert essence(client.decide(records[0])) == essence(
            Runtime.load(folder).decide(records[0])
        )


def test_the_readmes_service_runs_as_written():
    [code] = re.findall(
        r"```python\n(import bentoml.*?)```", (ROOT / "README.md").read_text(), re.S
    )

    def platform(plan, scratch):
        bundles.write(scratch / "payments", name="payments")
        (scratch / "service.py").write_text(code)
        return bento.command(plan, scratch, "service:Checkout")

    with launch(platform, Plan.on_loopback()) as server:
        body = {"order": {"amount": 900}}
        assert httpx.post(f"{server.url}/check", json=body, trust_env=False).text == "block"
