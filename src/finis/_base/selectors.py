"""Label selectors, in kubectl's text form and in the API's structured one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from finis._base.errors import InputError

_KEY = r"[A-Za-z0-9][A-Za-z0-9._/-]*"
_VALUE = r"[A-Za-z0-9._-]*"
_TERM = re.compile(
    rf"""\s*(?:
        !\s*(?P<absent>{_KEY})
      | (?P<key>{_KEY})(?:
            \s*(?P<sign>==|!=|=|<|>)\s*(?P<value>{_VALUE})
          | \s+(?P<word>in|notin)\s*\((?P<values>[A-Za-z0-9._,\s-]*)\)
        )?
    )\s*(?:,(?!\s*\Z)|\Z)""",
    re.VERBOSE,
)
_OPERATORS = {
    "=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn", "<": "Lt", ">": "Gt",
}  # fmt: skip


class _Term(NamedTuple):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        if value is None or not value.isdecimal():
            return False
        bound = int(self.values[0])
        return int(value) < bound if self.operator == "Lt" else int(value) > bound

    def __str__(self) -> str:
        # Checked here, not on creation: annotation selectors match any text and are never sent.
        if not (re.fullmatch(_KEY, self.key) and all(re.fullmatch(_VALUE, v) for v in self.values)):
            raise InputError(f"{self.key!r} with {list(self.values)} cannot be in a label selector")
        values = ",".join(self.values)
        one = len(self.values) == 1
        return {
            "In": f"{self.key}={values}" if one else f"{self.key} in ({values})",
            "NotIn": f"{self.key}!={values}" if one else f"{self.key} notin ({values})",
            "Exists": self.key,
            "DoesNotExist": f"!{self.key}",
            "Lt": f"{self.key}<{values}",
            "Gt": f"{self.key}>{values}",
        }[self.operator]


@dataclass(frozen=True, slots=True, init=False)
class Selector:
    """A label selector: `"app=web,tier in (a,b)"`, `{"app": "web"}` or a LabelSelector as a dict.

    An empty one matches everything and is false.

    `str()` gives its text. Raises `InputError` if it is malformed.
    """

    _terms: tuple[_Term, ...]

    def __init__(self, source: SelectorLike = None) -> None:
        if isinstance(source, Selector):
            terms = source._terms
        elif isinstance(source, str):
            terms = tuple(_parse(source))
        else:
            terms = tuple(_structured(source or {}))
        object.__setattr__(self, "_terms", terms)

    def matches(self, labels: Mapping[str, str]) -> bool:
        """Whether these labels meet every term."""
        return all(term.matches(labels) for term in self._terms)

    def needs(self) -> list[tuple[str, ...]]:
        """For an index: whatever matches has one entry of each tuple, as `key` or `key=value`."""
        return [
            tuple(f"{key}={value}" for value in values) if operator == "In" else (key,)
            for key, operator, values in self._terms
            if operator not in ("NotIn", "DoesNotExist")
        ]

    def __bool__(self) -> bool:
        return bool(self._terms)

    def __str__(self) -> str:
        return ",".join(map(str, self._terms))


SelectorLike: TypeAlias = Selector | str | Mapping[str, Any] | None


def entries(labels: Mapping[str, str]) -> list[str]:
    """What an index files these labels under: see `Selector.needs`."""
    return [*labels, *(f"{key}={value}" for key, value in labels.items())]


def _parse(text: str) -> Iterator[_Term]:
    position = 0
    while text[position:].strip():
        term = _TERM.match(text, position)
        if term is None or (term["sign"] in ("<", ">") and not term["value"].isdecimal()):
            raise InputError(
                f"cannot read the label selector {text!r} from {text[position:]!r} on; "
                "write terms like app=web, tier!=db, env in (a,b), key or !key"
            )
        position = term.end()
        if term["absent"]:
            yield _Term(term["absent"], "DoesNotExist")
        elif term["sign"]:
            yield _Term(term["key"], _OPERATORS[term["sign"]], (term["value"],))
        elif term["word"]:
            values = tuple(value.strip() for value in term["values"].split(","))
            yield _Term(term["key"], _OPERATORS[term["word"]], values)
        else:
            yield _Term(term["key"], "Exists")


def _structured(source: Mapping[str, Any]) -> Iterator[_Term]:
    plain = not source.keys() <= {"matchLabels", "matchExpressions"}
    for key, value in (source if plain else source.get("matchLabels") or {}).items():
        if not isinstance(value, str):
            raise InputError(f"the selector's value for {key!r} must be text, not {value!r}")
        yield _Term(key, "In", (value,))
    for expression in () if plain else source.get("matchExpressions") or ():
        key, operator = expression.get("key"), expression.get("operator")
        values = tuple(expression.get("values") or ())
        if not key or operator not in ("In", "NotIn", "Exists", "DoesNotExist"):
            raise InputError(
                f"the selector expression {expression!r} needs a key, and one of the operators "
                "In, NotIn, Exists and DoesNotExist"
            )
        if bool(values) != (operator in ("In", "NotIn")):
            raise InputError(
                f"the selector expression {expression!r}: In and NotIn need values, "
                "and the other operators take none"
            )
        yield _Term(key, operator, values)
