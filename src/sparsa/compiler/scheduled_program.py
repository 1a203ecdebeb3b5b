"""A graph that is ready to lower for a backend."""

from __future__ import annotations

import functools

from sparsa.compiler.backend_protocol import Backend
from sparsa.compiler.boundary import Boundary
from sparsa.compiler.graph.fingerprint import fingerprint
from sparsa.compiler.graph.nodes import Graph
from sparsa.compiler.loop.statements import Module
from sparsa.compiler.scheduling import Step, schedule_program


class Program:
    """Its steps and its code are made when they are first wanted, since cached code needs neither."""

    def __init__(self, graph: Graph, backend: Backend) -> None:
        self.graph, self.backend, self.boundary = graph, backend, Boundary(graph)

    @functools.cached_property
    def key(self) -> str:
        return fingerprint(self.graph)

    @functools.cached_property
    def steps(self) -> list[Step]:
        return schedule_program(self.boundary, self.graph, self.backend)

    @functools.cached_property
    def module(self) -> Module:
        return self.lower()

    def lower(self) -> Module:
        """For one use. Its many objects are then freed at once, and the garbage collector never scans them."""
        return self.backend.lower(self.boundary.interface, self.steps)
