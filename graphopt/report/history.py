"""Which nodes each rewrite took and gave. The engine keeps this; a report reads it."""

import itertools
from dataclasses import dataclass, field

from graphopt.ir.graph import Graph, Node
from graphopt.report.record import Entry

_site_numbers = itertools.count()


@dataclass(frozen=True)
class Change:
    entry: Entry
    root: Node
    removed: list[Node]
    added: list[Node]


@dataclass
class History:
    # The graph that is being rewritten.
    graph: Graph | None = None
    # The nodes as they were captured, at every depth, each with the node whose body held it.
    captured: dict[Node, Node | None] = field(default_factory=dict)
    # The `Entry.site` of each node at which a rule had something to say.
    sites: dict[Node, int] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    # For each node that does another's work behind a work-around or in blocks, that other node.
    copies: dict[Node, Node] = field(default_factory=dict)

    def begin(self, graph: Graph) -> None:
        self.graph, self.captured = graph, holders(graph)

    def site_of(self, node: Node) -> int:
        return self.sites.setdefault(node, next(_site_numbers))


def holders(graph: Graph) -> dict[Node, Node | None]:
    """Every node at every depth, with the node whose body holds it. A holder comes before what it holds."""
    found: dict[Node, Node | None] = dict.fromkeys(graph.nodes)
    for each in graph.walk():
        for node in each.nodes:
            for bodies in node.bodies.values():
                found.update((inner, node) for body in bodies for inner in body.nodes)
    return found
