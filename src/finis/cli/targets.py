"""TYPE and TARGET arguments, as kubectl takes them."""

from __future__ import annotations

from collections.abc import Sequence

import click

from finis._kube.targets import Target


def parse_targets(args: Sequence[str]) -> list[Target]:
    """`TYPE/NAME…`, `TYPE[,TYPE…] NAME…`, or `TYPE[,TYPE…]` alone, which gives no names."""
    if not any("/" in arg for arg in args):
        names = [_name(name, name) for name in args[1:]]
        types = parse_types(args[:1])
        return [Target(type_, name) for type_, _ in types for name in names] or types
    for arg in args:
        if "/" not in arg:
            raise click.UsageError(
                f"cannot place {arg!r}: write every target as TYPE/NAME, or one TYPE and then names"
            )
    return parse_types(args)


def parse_types(args: Sequence[str]) -> list[Target]:
    """Arguments that each stand alone: `TYPE[,TYPE…]` or `TYPE/NAME`."""
    targets = []
    for arg in args:
        types, slash, name = arg.partition("/")
        if not all(types.split(",")):
            raise click.UsageError(f"{arg!r} lacks a TYPE, such as deploy or cm,secret")
        if slash and "," in types:
            raise click.UsageError(f"{arg!r} has several types: TYPE/NAME takes one")
        targets += [
            Target(type_, _name(name, arg) if slash else None) for type_ in types.split(",")
        ]
    return list(dict.fromkeys(targets))


def _name(name: str, arg: str) -> str:
    if name in ("", ".", "..") or "/" in name or "%" in name:
        raise click.UsageError(f"{arg!r} names no object: write TYPE/NAME or TYPE NAME")
    return name
