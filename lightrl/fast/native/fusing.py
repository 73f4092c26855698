"""Gathering assignments of one shape into one loop, whose values then stay in registers."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import TypeAlias

from lightrl.fast.native.statements import Assignment, Call, Product, Statement
from lightrl.fast.native.views import Buffer, View

SHARED_FROM = 2**15  # places, from which threads share a loop
_SMALL = 16  # places, up to which the call is most of a loop's cost


@dataclass(eq=False)
class Loop:
    shape: tuple[int, ...]
    assignments: list[Assignment]
    is_open: bool  # to further ones

    def reads(self) -> list[View]:
        return [view for each in self.assignments for view in each.reads()]

    def writes(self) -> list[View]:
        return [each.target for each in self.assignments]


Step: TypeAlias = Loop | Product | Call


def fuse(statements: list[Statement]) -> list[Step]:
    """An assignment may move up to the last step that it depends on, and into it if they meet only place by place."""
    steps: list[Step] = []
    uses: dict[Buffer, list[tuple[int, View, tuple[int, int], bool]]] = defaultdict(list)
    for statement in statements:
        if isinstance(statement, Assignment):
            statement = _in_memory_order(statement)
        own = [(view, False) for view in statement.reads()] + [(view, True) for view in statement.writes()]
        earliest = latest_met = 0
        for view, writes in own:
            start, end = view.span()
            for place, other, (low, high), wrote in uses[view.buffer]:
                if (writes or wrote) and start < high and low < end:
                    is_in_step = other == view and not view.lookup and 0 not in view.strides
                    earliest, latest_met = max(earliest, place + (not is_in_step)), max(latest_met, place)
        place = _place(statement, steps, earliest, latest_met)
        for view, writes in own:
            uses[view.buffer].append((place, view, view.span(), writes))
    return steps


def _place(statement: Statement, steps: list[Step], earliest: int, latest_met: int) -> int:
    if not isinstance(statement, Assignment):
        steps.append(statement)
        return len(steps) - 1
    shape, size = statement.target.shape, math.prod(statement.target.shape)
    strides = statement.target.strides
    is_alone = statement.reduction in ("amax", "amin")
    is_alone |= size >= SHARED_FROM and not strides[0] and any(strides)  # threads cannot share a sum down columns
    is_alone |= statement.is_serial or (size > _SMALL and any(view.lookup for view in statement.reads()))
    places = range(earliest, len(steps))
    if size > _SMALL:  # it gains only beside what it reads, or what will read it
        large = [at for at in places if not (isinstance(step := steps[at], Loop) and math.prod(step.shape) <= _SMALL)]
        places = [at for at in (*large[-1:], latest_met) if at in places]  # type: ignore[assignment]
    for place in () if is_alone else places:
        if isinstance(step := steps[place], Loop) and step.is_open and step.shape == shape:
            step.assignments.append(statement)
            return place
    steps.append(Loop(shape, [statement], not is_alone))
    return len(steps) - 1


def _in_memory_order(assignment: Assignment) -> Assignment:
    """Without dimensions of size 1, and with the last running through neighbours."""
    target, operands = assignment.target, assignment.operands
    dims = [dim for dim, size in enumerate(target.shape) if size != 1]
    guide = assignment.reads()[0] if assignment.reduction else target
    if not assignment.is_serial:
        dims.sort(key=lambda dim: -guide.strides[dim] or -math.inf)
    operands = [(each.select(dims) if isinstance(each, View) else each, dtype) for each, dtype in operands]
    return assignment._replace(target=target.select(dims), operands=operands)
