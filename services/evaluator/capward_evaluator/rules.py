"""A policy's rules, compiled."""

from functools import lru_cache
from typing import Any, Final

import msgspec
from cel_expr_python import cel

from capward.errors import Code, RefusedError
from capward.mesh.edge.placement import Why, digest_of
from capward.mesh.policy.records import Policy
from capward.mesh.protocol import names
from capward.mesh.protocol.names import quoted
from capward_evaluator import facts

RULES: Final = 64  # of each kind
RULE_CHARS: Final = 2048
SOURCES: Final = 64
AGE_SECONDS: Final = 366 * 86400
RESULTS_KEPT: Final = 4096  # by each rule
REMEMBERED_BYTES: Final = 256  # of the facts behind one result

Fault = tuple[Why, str]

_MAP: Final = cel.Type.Map(cel.Type.STRING, cel.Type.DYN)
_VARIABLES: Final = {"node": frozenset({"node"}), "device": frozenset({"node", "device"})}
_ENVIRONMENTS: Final = {
    kind: cel.NewEnv(variables=dict.fromkeys(variables, _MAP))
    for kind, variables in _VARIABLES.items()
}
_encode: Final = msgspec.json.Encoder().encode


def _invalid(message: str) -> RefusedError:
    return RefusedError(Code.INVALID_REQUEST, message)


def _cause(text: object) -> str:
    first = str(text).partition("\n")[0]
    for noise in ("INVALID_ARGUMENT: ", "UNKNOWN: ", "ERROR: ", "<input>:"):
        first = first.removeprefix(noise)
    return first[:200]


class Rule:
    def __init__(self, kind: str, text: str) -> None:
        self.title = f"{kind} rule {quoted(text)}"
        if len(text) > RULE_CHARS:
            raise _invalid(f"{self.title} has {len(text)} characters; the limit is {RULE_CHARS}")
        try:
            self._program = _ENVIRONMENTS[kind].compile(text)
            self._facts_read = facts.FactsRead(self._program.serialize(), _VARIABLES[kind])
        except (RuntimeError, TypeError) as error:
            raise _invalid(f"{self.title} does not compile: {_cause(error)}") from None
        if (gives := self._program.return_type()) not in (cel.Type.BOOL, cel.Type.DYN):
            raise _invalid(f"{self.title} gives {str(gives).lower()}, not true or false")
        self._results: dict[bytes, Fault | None] = {}

    def fault(self, variables: dict[str, Any]) -> Fault | None:
        """None if it holds. Many nodes have equal facts, so results are cached by those."""
        taken = self._facts_read.take(variables)
        if isinstance(taken, tuple):
            return Why.RULE_ERROR, f"needs {quoted('.'.join(taken))}, which is missing"
        read = _encode(taken)
        if read in self._results:
            return self._results[read]
        found = self._run(taken)
        if len(read) <= REMEMBERED_BYTES:
            if len(self._results) >= RESULTS_KEPT:
                self._results.clear()
            self._results[read] = found
        return found

    def _run(self, variables: dict[str, Any]) -> Fault | None:
        if flaw := facts.flaw_in(variables):
            return Why.RULE_ERROR, f"reads {flaw}"
        try:
            result = self._program.eval(data=variables)
            value = result.value()
        except (RuntimeError, TypeError, ValueError) as error:
            return Why.RULE_ERROR, f"cannot be worked out: {_cause(error)}"
        if value is True:
            return None
        if value is False:
            return Why.RULE_FAILED, "does not hold"
        if result.type() == cel.Type.ERROR:
            return Why.RULE_ERROR, f"cannot be worked out: {_cause(value)}"
        return Why.RULE_ERROR, "gives neither true nor false"


class Compiled:
    def __init__(self, policy: Policy) -> None:
        _check(policy)
        self.policy = policy
        self.digest = digest_of(policy)
        self.node = [Rule("node", text) for text in policy.node]
        self.device = [Rule("device", text) for text in policy.device]


def _check(policy: Policy) -> None:
    if not names.is_label(policy.name):
        raise _invalid(f"{quoted(policy.name)} is not a policy name. Use {names.LABEL_RULE}.")
    if not 0 < len(policy.accepted_sources) <= SOURCES:
        raise _invalid(f"accepted_sources must name 1 to {SOURCES} sources, such as inventory")
    for source in policy.accepted_sources:
        if not names.is_label(source):
            raise _invalid(f"{quoted(source)} is not a source name. Use {names.LABEL_RULE}.")
    if not 0 < policy.max_age_seconds <= AGE_SECONDS:
        raise _invalid(f"max_age_seconds must be from 1 to {AGE_SECONDS}")
    if max(len(policy.node), len(policy.device)) > RULES:
        raise _invalid(f"a policy has up to {RULES} node rules and {RULES} device rules")


@lru_cache(maxsize=256)
def compiled(policy: Policy) -> Compiled:
    """Raise RefusedError for a policy that cannot be used."""
    return Compiled(policy)
