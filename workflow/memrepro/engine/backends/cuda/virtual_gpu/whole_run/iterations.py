"""Divides a script into iterations, and records what each does outside its models.

An iteration starts at a call of an outermost model, unless an earlier call's autograd graph still
awaits its backward pass. So a step may have several, and each batch of an evaluation is one.
"""

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

import torch

from memrepro.engine.compat.torch_internals import (
    get_graph_leaves,
    get_sequence_number,
    list_graph_nodes,
)

from .frozen_allocator import Site


@dataclass(slots=True)
class Iteration:
    is_skipped: bool = False
    is_repeatable: bool = True
    """Whether each of its model calls could be skipped in a like iteration."""
    is_first_skipped: bool = False
    site: Site = field(default_factory=Site)
    path: list[Hashable] = field(default_factory=list)
    """What it called."""
    details: list[Hashable] = field(default_factory=list)
    """With which shapes."""
    sizes: list[int] = field(default_factory=list)
    """Of the inputs of its models."""
    created_bytes: int = 0
    model_calls: list[int] = field(default_factory=list)
    """The ordinal of each call's family."""
    models: "list[weakref.ref[torch.nn.Module]]" = field(default_factory=list)


class _Token:
    """Lives as long as an autograd node."""


class PendingGraphs:
    """The live autograd graphs of model calls that no backward pass has reached."""

    def __init__(self) -> None:
        self._tokens: weakref.WeakSet[_Token] = weakref.WeakSet()
        self._calls: weakref.WeakValueDictionary[int, _Token] = weakref.WeakValueDictionary()

    def __bool__(self) -> bool:
        return bool(self._tokens)

    def add_call(self, outputs: Iterable[torch.Tensor]) -> None:
        token = _Token()
        for output in outputs:
            if (node := output.grad_fn) is not None:
                node.metadata.setdefault(_Token, []).append(token)  # type: ignore[attr-defined]
                self._calls[get_sequence_number(node)] = token
                self._tokens.add(token)

    def consume_graph(self, outputs: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Report a backward pass from `outputs`. Return the leaves of their graph."""
        nodes = list_graph_nodes(outputs)
        for node in nodes:
            if token := self._calls.get(get_sequence_number(node)):
                self._tokens.discard(token)
        return get_graph_leaves(nodes)
