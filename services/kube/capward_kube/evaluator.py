"""The evaluator, reached through the gateway. No failure here ever reads as allow."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple
from urllib.parse import quote

import httpx
import msgspec

from capward.errors import CapwardError, Code, RefusedError, UnavailableError
from capward.mesh.connect import tls
from capward.mesh.connect.urls import checked_url, gateway_options
from capward.mesh.edge.placement import FILTER_NODES, Binding, Candidate, Decision, Reason, Why

ANSWER_SECONDS: Final = 4.0
POLICY_UNKNOWN: Final = "POLICY_UNKNOWN"


class Ruling(NamedTuple):
    """A node is allowed if there is no reason against it."""

    reasons: Sequence[Reason]
    incarnation: str = ""  # the evidence's
    profile: str = ""

    @classmethod
    def against(cls, code: str, message: str) -> "Ruling":
        return cls([Reason(code, message)])

    @classmethod
    def of(cls, decision: Decision) -> "Ruling":
        unexplained = Reason(decision.verdict.upper(), "the evaluator gave no reason")
        reasons = [] if decision.verdict == "allow" else decision.reasons or [unexplained]
        return cls(reasons, decision.incarnation, decision.profile)

    @property
    def codes(self) -> frozenset[str]:
        return frozenset(each.code for each in self.reasons)


class _Decisions(msgspec.Struct):
    items: list[Decision]


class _Problem(msgspec.Struct):
    code: str
    error: str


def ruling_for(error: CapwardError) -> Ruling:
    if isinstance(error, RefusedError) and error.code == Code.NOT_FOUND:
        return Ruling.against(POLICY_UNKNOWN, error.message)
    return Ruling.against(Why.EVALUATOR_UNAVAILABLE, str(error))


class Evaluator:
    def __init__(self, url: str, api_key: str, ca: str) -> None:
        self._url = checked_url(url, "CAPWARD_URL")
        self._http = httpx.AsyncClient(**gateway_options(self._url, api_key, ca), timeout=None)

    async def close(self) -> None:
        await self._http.aclose()

    async def judge(self, policy: str, nodes: Sequence[Candidate]) -> dict[str, Ruling]:
        """A ruling for every node, whatever happens."""
        rulings: dict[str, Ruling] = {}
        try:
            for start in range(0, len(nodes), FILTER_NODES):
                part = nodes[start : start + FILTER_NODES]
                body = {"policy": policy, "nodes": part, "mode": "enforce"}
                items = (await self._post("/placement/filter", body, _Decisions)).items
                if [each.node for each in items] != [each.node for each in part]:
                    raise UnavailableError("the evaluator answered about other nodes")
                rulings |= {each.node: Ruling.of(each) for each in items}
        except CapwardError as error:
            return dict.fromkeys((each.node for each in nodes), ruling_for(error))
        return rulings

    async def intend(self, policy: str, node: Candidate, pod: Mapping[str, str]) -> Binding:
        """Judge afresh. With an `operation`, the intent is in the evidence log."""
        body = {"policy": policy, **msgspec.structs.asdict(node), **pod}
        intent: Binding = await self._post("/placement/bindings", body, Binding)
        return intent

    async def conclude(self, operation: str, result: str, code: str) -> None:
        path = f"/placement/bindings/{quote(operation, safe='')}/outcome"
        await self._post(path, {"result": result, "code": code}, None)

    async def _post(self, path: str, body: object, shape: type | None) -> Any:
        gateway, headers = f"the gateway at {self._url}", {"Content-Type": "application/json"}
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                content = msgspec.json.encode(body)
                response = await self._http.post(path, content=content, headers=headers)
            if response.is_success:
                return shape and msgspec.json.decode(response.content, type=shape)
            problem = msgspec.json.decode(response.content, type=_Problem)
        except (httpx.HTTPError, OSError) as error:
            silence = f"{gateway} did not answer ({str(error) or 'timed out'})"
            raise UnavailableError(tls.distrust(error, gateway) or silence) from None
        except (msgspec.DecodeError, UnicodeError):
            raise UnavailableError(f"{gateway} does not answer as capward does") from None
        if response.is_server_error:
            raise UnavailableError(problem.error)
        raise RefusedError(problem.code, problem.error)
