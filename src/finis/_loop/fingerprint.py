"""Telling whether two processes declare the same `when`, though it may be a function."""

from __future__ import annotations

import ast
import functools
import inspect
import os
import re
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from enum import Enum
from hashlib import blake2b
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from finis._base.selectors import Selector

_PLAIN = (str, bytes, int, float, type(None), Enum, PurePath, re.Pattern, Selector)
_DEPTH = 10
_ABSENT = object()


def digest(text: str) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=5).hexdigest()


def fingerprint(when: Any) -> str:
    """A text that is the same wherever the same selector or predicate is declared.

    For a predicate it is `(CODE:VALUES)`: digests of its source, and of the settings that it reads.
    One file that is started once for each region thus gives as many fingerprints.
    """
    if not callable(when):
        terms = (term._replace(values=tuple(sorted(term.values))) for term in Selector(when)._terms)
        return ",".join(sorted(map(str, terms)))
    reader = _Reader()
    # Twice: a function that is reached late may name an attribute of a value that was passed early.
    reader.show(when)
    reader.seen.clear()
    values = reader.show(when)
    return f"({digest(repr(sorted(reader.code)))}:{digest(values)})"


class _Reader:
    """Shows as much of a value as the predicate's code can read, and never an address."""

    def __init__(self) -> None:
        self.code: set[str] = set()
        self.seen: dict[int, object] = {}
        self._names: set[str] = set()
        self._package: str | None = None

    def show(self, value: Any, depth: int = _DEPTH) -> str:
        def inner(item: object) -> str:
            return self.show(item, depth - 1)

        if isinstance(value, _PLAIN):
            return repr(value)
        if depth == 0 or id(value) in self.seen:
            return ""
        self.seen[id(value)] = value
        if value is os.environ or value is os.getenv:
            return repr([(name, os.environ[name]) for name in sorted(self._names & {*os.environ})])
        if isinstance(value, Mapping):
            return repr(sorted(f"{inner(key)}:{inner(item)}" for key, item in value.items()))
        if isinstance(value, Set):
            return repr(sorted(map(inner, value)))
        return repr([inner(part) for part in self._parts(value)])

    def _parts(self, value: Any) -> Iterator[object]:
        if isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, functools.partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, FunctionType):
            yield from self._read_by(value)
        else:
            for name in ("__call__", *sorted(self._names)):
                # Statically: a property could do anything.
                found = inspect.getattr_static(value, name, _ABSENT)
                if inspect.ismemberdescriptor(found):
                    found = getattr(value, name, _ABSENT)
                if isinstance(found, property):
                    found = found.fget
                if found is os or not (found is _ABSENT or isinstance(found, ModuleType)):
                    yield from (name, found)

    def _read_by(self, function: FunctionType) -> Iterator[object]:
        package = (function.__module__ or "").partition(".")[0]
        self._package = self._package or package
        mentioned = set(_mentions(function.__code__))
        self._names |= mentioned
        # Two copies may run on different versions of a library.
        if package == self._package:
            self.code.add(_source(function))
            yield from (function.__defaults__, function.__kwdefaults__)
        for name in sorted(mentioned & function.__globals__.keys()):
            found = function.__globals__[name]
            # A helper's module may well read the setting.
            if package == self._package or isinstance(found, str) or found is os:
                yield found
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # It has no value yet.
                yield cell.cell_contents


def _mentions(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _mentions(constant)
        elif isinstance(constant, str):
            yield constant


def _source(function: FunctionType) -> str:
    """Without comments and layout. Bytecode would differ between versions of Python."""
    code = function.__code__
    with suppress(OSError, SyntaxError):
        found = [
            ast.unparse(node)
            for node in ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
            if isinstance(node, ast.Lambda | ast.FunctionDef)
            and getattr(node, "name", "<lambda>") == code.co_name
            and min(n.lineno for n in (node, *getattr(node, "decorator_list", ())))
            == code.co_firstlineno
        ]
        if found:
            return "\n".join(found)
    return repr(sorted(_mentions(code)))
