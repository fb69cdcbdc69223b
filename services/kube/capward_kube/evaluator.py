"""The evaluator, reached through the gateway. A failure never allows a node."""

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


class NodeVerdict(NamedTuple):
    """A node is allowed if there is no reason against it."""

    reasons: Sequence[Reason]
    incarnation: str = ""  # the one in the node's evidence
    profile: str = ""

    @classmethod
    def refused(cls, code: str, message: str) -> "NodeVerdict":
        return cls([Reason(code, message)])

    @classmethod
    def of(cls, decision: Decision) -> "NodeVerdict":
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


def verdict_for_error(error: CapwardError) -> NodeVerdict:
    if isinstance(error, RefusedError) and error.code == Code.NOT_FOUND:
        return NodeVerdict.refused(POLICY_UNKNOWN, error.message)
    return NodeVerdict.refused(Why.EVALUATOR_UNAVAILABLE, str(error))


class EvaluatorClient:
    def __init__(self, url: str, api_key: str, ca: str) -> None:
        self._url = checked_url(url, "CAPWARD_URL")
        self._http = httpx.AsyncClient(**gateway_options(self._url, api_key, ca), timeout=None)

    async def close(self) -> None:
        await self._http.aclose()

    async def filter(self, policy: str, nodes: Sequence[Candidate]) -> dict[str, NodeVerdict]:
        """A verdict for every node. If the evaluator fails, every node is refused."""
        verdicts: dict[str, NodeVerdict] = {}
        try:
            for start in range(0, len(nodes), FILTER_NODES):
                part = nodes[start : start + FILTER_NODES]
                body = {"policy": policy, "nodes": part, "mode": "enforce"}
                items = (await self._post("/placement/filter", body, _Decisions)).items
                if [each.node for each in items] != [each.node for each in part]:
                    raise UnavailableError("the evaluator answered about other nodes")
                verdicts |= {each.node: NodeVerdict.of(each) for each in items}
        except CapwardError as error:
            return dict.fromkeys((each.node for each in nodes), verdict_for_error(error))
        return verdicts

    async def store_intent(self, policy: str, node: Candidate, pod: Mapping[str, str]) -> Binding:
        """Evaluate the node again. With an `operation`, the intent is in the evidence log."""
        body = {"policy": policy, **msgspec.structs.asdict(node), **pod}
        intent: Binding = await self._post("/placement/bindings", body, Binding)
        return intent

    async def store_outcome(self, operation: str, result: str, code: str) -> None:
        path = f"/placement/bindings/{quote(operation, safe='')}/outcome"
        await self._post(path, {"result": result, "code": code}, None)

    async def _post(self, path: str, body: object, record: type | None) -> Any:
        gateway, headers = f"the gateway at {self._url}", {"Content-Type": "application/json"}
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                content = msgspec.json.encode(body)
                response = await self._http.post(path, content=content, headers=headers)
            if response.is_success:
                return record and msgspec.json.decode(response.content, type=record)
            problem = msgspec.json.decode(response.content, type=_Problem)
        except (httpx.HTTPError, OSError) as error:
            no_answer = f"{gateway} did not answer ({str(error) or 'timed out'})"
            raise UnavailableError(tls.distrust(error, gateway) or no_answer) from None
        except (msgspec.DecodeError, UnicodeError):
            raise UnavailableError(f"{gateway} does not answer as capward does") from None
        if response.is_server_error:
            raise UnavailableError(problem.error)
        raise RefusedError(problem.code, problem.error)
