"""Your own BentoML service that calls a bundle. Run: bentoml serve bento_depends:Checker"""

from typing import Any

import bentoml
from enrichment import enrich

from bento_service import make_runner


@bentoml.service(logging={"access": {"enabled": False}})
class Checker:
    laya = bentoml.depends(make_runner("phishing"))

    @bentoml.api
    async def check(self, page: dict[str, Any]) -> dict[str, Any]:
        [decision] = await self.laya.decide_many([enrich(page)])
        return decision  # a dict; for an invalid record, `action` is None and `error` says why
