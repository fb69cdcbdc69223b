"""Which Pods a run is about: a namespace, a label selector, an age and a limit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

import msgspec

from capward.mesh.base.errors import DNS_LABEL, ConfigurationError, check_label

DEFAULT_AGE_SECONDS: Final = 24 * 3600
MAX_AGE_SECONDS: Final = 100 * 365 * 24 * 3600
DEFAULT_LIMIT: Final = 100
MAX_LIMIT: Final = 100_000
SELECTOR_CHARACTERS: Final = 2048  # keeps every event far below its size limit

_WORD: Final = r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_KEY: Final = rf"(?:{DNS_LABEL}(?:\.{DNS_LABEL})*/)?{_WORD}"
_EXISTS: Final = re.compile(rf"(!?) *({_KEY})")
_EQUALS: Final = re.compile(rf"({_KEY}) *(==|=|!=) *({_WORD})?")
_AMONG: Final = re.compile(rf"({_KEY}) +(in|notin) *\( *({_WORD}(?: *, *{_WORD})*) *\)")
_OUTER_COMMA: Final = re.compile(r",(?![^()]*\))")


@dataclass(frozen=True)
class Requirement:
    key: str
    values: tuple[str, ...] | None  # None asks only whether the label is there
    negated: bool

    def holds(self, labels: Mapping[str, str]) -> bool:
        found = self.key in labels and (self.values is None or labels[self.key] in self.values)
        return found != self.negated

    def __str__(self) -> str:
        if self.values is None:
            return f"!{self.key}" if self.negated else self.key
        if len(self.values) == 1:
            return f"{self.key}{'!=' if self.negated else '='}{self.values[0]}"
        return f"{self.key} {'notin' if self.negated else 'in'} ({','.join(self.values)})"


def requirements(selector: str) -> tuple[Requirement, ...]:
    """Parse a label selector. Kubernetes reads a blank one as every Pod, so that is an error."""
    if not isinstance(selector, str) or not selector.strip():
        raise ConfigurationError("a label selector is required, such as app=etl")
    if len(selector) > SELECTOR_CHARACTERS:
        raise ConfigurationError(f"the selector is longer than {SELECTOR_CHARACTERS} characters")
    return tuple(_requirement(term.strip()) for term in _OUTER_COMMA.split(selector))


def _requirement(term: str) -> Requirement:
    if match := _EXISTS.fullmatch(term):
        return Requirement(match[2], None, bool(match[1]))
    if match := _EQUALS.fullmatch(term):
        return Requirement(match[1], (match[3] or "",), match[2] == "!=")
    if match := _AMONG.fullmatch(term):
        values = sorted({value.strip() for value in match[3].split(",")})
        return Requirement(match[1], tuple(values), match[2] == "notin")
    raise ConfigurationError(
        f"{term[:80]!r} in the selector is not a label requirement. Separate with commas any of: "
        "key=value, key!=value, key in (a,b), key notin (a,b), key, !key."
    )


class Policy(msgspec.Struct, frozen=True):
    """Checked when made. The selector is kept in one spelling, whatever its order and spacing."""

    namespace: str
    selector: str
    min_age_seconds: int = DEFAULT_AGE_SECONDS
    limit: int = DEFAULT_LIMIT

    def __post_init__(self) -> None:
        check_label(self.namespace, "namespace")
        normalized = ",".join(sorted({str(each) for each in requirements(self.selector)}))
        msgspec.structs.force_setattr(self, "selector", normalized)
        for what, value, least, most in (
            ("minimum age in seconds", self.min_age_seconds, 0, MAX_AGE_SECONDS),
            ("limit", self.limit, 1, MAX_LIMIT),
        ):
            if type(value) is not int or not least <= value <= most:
                raise ConfigurationError(
                    f"the {what} must be a whole number from {least} to {most}, not {value!r}"
                )
