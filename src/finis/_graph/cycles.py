"""Finding cycles, in linear time and without recursion."""

from __future__ import annotations

from collections.abc import Iterable, Mapping


def cycles(edges: Mapping[str, Iterable[str]]) -> list[list[str]]:
    """The strongly connected components of more than one node, by Tarjan's algorithm."""
    number: dict[str, int] = {}
    # The lowest number that each node reaches, until its component is complete.
    low: dict[str, int] = {}
    trail: list[str] = []
    found = []
    for start in edges:
        if start in number:
            continue
        number[start] = low[start] = len(number)
        path = [(start, iter(edges[start]), len(trail))]
        trail.append(start)
        while path:
            node, rest, place = path[-1]
            for other in rest:
                if other not in number:
                    number[other] = low[other] = len(number)
                    path.append((other, iter(edges.get(other, ())), len(trail)))
                    trail.append(other)
                    break
                low[node] = min(low[node], low.get(other, low[node]))
            else:
                path.pop()
                if low[node] < number[node]:
                    parent = path[-1][0]
                    low[parent] = min(low[parent], low[node])
                    continue
                component = trail[place:]
                del trail[place:]
                for member in component:
                    del low[member]
                if len(component) > 1:
                    found.append(component)
    return found
