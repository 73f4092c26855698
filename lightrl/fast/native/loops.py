"""The C of one loop. Addresses, numbers and long sizes are its arguments, so that many loops share their code."""

import math
from collections.abc import Collection

import torch

from lightrl.fast.native.fusing import SHARED_FROM, Loop
from lightrl.fast.native.statements import C_TYPES, Assignment
from lightrl.fast.native.views import Buffer, View

_LONGEST_LITERAL = 16
_SHORTEST_VECTOR = 8
_LONG_SUM = 2**17  # beyond it a float would lose too many digits
_COMBINED = {"sum": "{0} + {1}", "amax": "MAX({0}, {1})", "amin": "MIN({0}, {1})"}


class LoopWriter:
    """Each value is computed in the outermost of the nested loops that it can be, which is its level.

    Args:
        private: buffers that no other step uses, and which therefore need no memory.

    Attributes:
        arguments: numbers, and views whose addresses it takes.
    """

    def __init__(self, loop: Loop, private: Collection[Buffer]) -> None:
        self.arguments: list[View | float] = []
        self._dims, self._sizes = _merged(loop)
        self._depth = depth = len(self._sizes)
        self._levels: list[list[str]] = [[] for _ in range(depth + 1)]
        self._endings: list[str] = []  # after the innermost loop
        self._values: dict[View, tuple[str, int]] = {}
        self._numbers: dict[tuple[str, torch.dtype], str] = {}
        self._sums: list[str] = []
        self._count, self._is_vector = 0, depth > 0 and self._sizes[-1] >= _SHORTEST_VECTOR
        self._is_shared = math.prod(loop.shape) >= SHARED_FROM
        for assignment in loop.assignments:
            self._assign(assignment)
        for target in dict.fromkeys(each.target for each in loop.assignments if not each.reduction):
            if target.buffer not in private:
                self._levels[depth].append(f"{self._element(target)[0]} = {self._values[target][0]};")
        self.body = self._nested()

    def _assign(self, assignment: Assignment) -> None:
        operands = [self._operand(*each) for each in assignment.operands]
        expression = assignment.expression.format(*(name for name, _ in operands))
        level, target = max((level for _, level in operands), default=0), assignment.target
        if assignment.is_serial:
            self._is_vector = self._is_shared = False
        if assignment.reduction:
            self._reduce(assignment.reduction, target, expression)
        else:
            self._values[target] = self._define(C_TYPES[target.dtype], expression, level), level

    def _reduce(self, reduction: str, target: View, value: str) -> None:
        combined, depth = _COMBINED[reduction], self._depth
        self._is_shared &= any(target.strides[:1])  # no sum may depend on which thread comes first
        start = "0" if reduction == "sum" else self._operand(_extreme(target.dtype, reduction), target.dtype)[0]
        count = math.prod(size for size, stride in zip(target.shape, target.strides, strict=True) if stride)
        pointer, count_name = self._argument(target), self._integer(count)
        self._levels[0].append(f"for (i64 i = 0; i < {count_name}; i++) {pointer}[i] = {start};")
        element, level = self._element(target)
        if level < depth:
            is_long = target.dtype is torch.float32 and self._sizes[-1] > _LONG_SUM
            running = self._define("double" if is_long else C_TYPES[target.dtype], start, depth - 1)
            self._endings.append(f"{element} = {combined.format(element, running)};")
            self._sums.append(element := running)
            self._is_vector &= reduction == "sum"
        self._levels[depth].append(f"{element} = {combined.format(element, value)};")

    def _operand(self, operand: View | float, dtype: torch.dtype) -> tuple[str, int]:
        if not isinstance(operand, View):
            if (key := (repr(operand), dtype)) not in self._numbers:
                is_plain = type(operand) is not float and abs(operand) <= 2**31 and not dtype.is_floating_point
                given = str(int(operand)) if is_plain or repr(operand) in ("0", "1") else self._argument(operand)
                self._numbers[key] = self._define(C_TYPES[dtype], given, 0)
            return self._numbers[key], 0
        if operand not in self._values:
            element, level = self._element(operand)
            self._values[operand] = self._define(C_TYPES[operand.dtype], element, level), level
        name, level = self._values[operand]
        return name if operand.dtype is dtype else f"(({C_TYPES[dtype]}){name})", level

    def _element(self, view: View) -> tuple[str, int]:
        strides = [view.strides[dim] for dim in self._dims]
        terms = [f"i{depth} * {self._integer(stride)}" for depth, stride in enumerate(strides) if stride]
        level = max((depth + 1 for depth, stride in enumerate(strides) if stride), default=0)
        if view.lookup:
            index, known_at = self._operand(view.lookup.index, torch.int64)
            self._levels[known_at].append(
                f"if ({index} < 0 || {index} >= {self._argument(view.lookup.size)}) return 1;"
            )
            terms.append(f"{index} * {self._integer(view.lookup.stride)}")
            level, self._is_shared = max(level, known_at), False
            self._is_vector &= known_at < self._depth
        return f"{self._argument(view)}[{' + '.join(terms) or 0}]", level

    def _integer(self, value: int) -> str:
        return str(value) if value <= _LONGEST_LITERAL else self._argument(value)

    def _argument(self, value: View | float) -> str:
        if isinstance(value, View):  # compilers make no vectors of booleans in memory
            kind, field = f"{C_TYPES[torch.uint8 if value.dtype is torch.bool else value.dtype]} *", "pointer"
        else:
            kind, field = ("double", "real") if isinstance(value, float) else ("i64", "integer")
        self.arguments.append(value)
        return self._define(kind, f"given[{len(self.arguments) - 1}].{field}", 0)

    def _define(self, kind: str, expression: str, level: int) -> str:
        if kind == C_TYPES[torch.bool]:  # with one of those, a loop may not become vectors
            kind, expression = "int", f"({expression}) != 0"
        self._count += 1
        self._levels[level].append(f"{kind} v{self._count} = {expression};")
        return f"v{self._count}"

    def _nested(self) -> str:
        sizes = [self._integer(size) for size in self._sizes]
        lines = list(self._levels[0])
        for depth, size in enumerate(sizes):
            clauses = ["parallel for"] if depth == 0 and self._is_shared else []
            if depth == self._depth - 1 and self._is_vector:
                clauses += ["simd", *(f"reduction(+ : {name})" for name in self._sums)]
            lines += [f"#pragma omp {' '.join(clauses)}"] if clauses else []
            lines += [f"for (i64 i{depth} = 0; i{depth} < {size}; i{depth}++) {{", *self._levels[depth + 1]]
        return "\n".join([*lines, *["}"] * bool(sizes), *self._endings, *["}"] * (len(sizes) - 1), "return 0;"])


def _merged(loop: Loop) -> tuple[list[int], list[int]]:
    """Neighbouring dimensions are one if every view runs straight on. Returns the last of each run, and its size."""
    all_strides = {view.strides for view in (*loop.reads(), *loop.writes())}
    dims: list[int] = []
    sizes: list[int] = []
    for dim, size in enumerate(loop.shape):
        if dim and all(strides[dim - 1] == strides[dim] * size for strides in all_strides):
            dims.pop()
            size *= sizes.pop()
        dims.append(dim)
        sizes.append(size)
    return dims, sizes


def _extreme(dtype: torch.dtype, reduction: str) -> float:
    """What every value beats."""
    if dtype is torch.bool:
        return reduction == "amin"
    low, high = (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return low if reduction == "amax" else high
