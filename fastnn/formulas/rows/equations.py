"""From a user's `function(x, u, y)` to a `RowFormula` that reads only the derivatives it needs."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, Literal

import sympy
from sympy.core.function import AppliedUndef
from sympy.core.relational import Relational

from fastnn.formulas.rows import symbolic
from fastnn.formulas.rows.symbolic import Expression, Writer
from fastnn.formulas.rows.tape import LOAD, Read, RowFormula, Tape

Use = Literal["values", "squares", "loss"]
_TARGET = re.compile(r"y\d+$")


@functools.lru_cache
def _symbols(name: str, count: int) -> tuple[Expression, ...]:
    return tuple(sympy.Symbol(f"{name}{i}", real=True) for i in range(count))


def _output(column: int, axes: tuple[int, ...], x: tuple[Expression, ...]) -> Expression:
    """An output or one of its derivatives. SymPy's own `Derivative` would not count as real."""
    name = "_".join([f"u{column}", *(f"x{axis}" for axis in axes)])
    # With these keywords, SymPy's cache tells it from a user's own function of the same name.
    members = {"column": column, "axes": axes, "_eval_derivative": _derivative, "diff": _diff}
    return sympy.Function(name, real=True, **members)(*x)


def _diff(output: Expression, *variables: Any, **options: Any) -> Expression:
    """By a symbol of the user's own, SymPy would give 0 in silence."""
    _own_row(output)
    for each in sympy.flatten(variables):
        if type(each) is sympy.Symbol and each not in output.args and not _TARGET.match(each.name):
            raise ValueError(
                f"u is differentiated by {each.name[:40]!r}, which is not one of its inputs; take "
                "the symbols from the function's first argument, as in `s, t = x`"
            )
    return sympy.Expr.diff(output, *variables, **options)


def _derivative(output: Expression, symbol: Expression) -> Expression:
    x = _own_row(output)
    if symbol not in x:
        return sympy.S.Zero
    if len(output.axes) == 2:
        raise ValueError(
            "a third derivative of the network is not available; give a derivative an output of "
            "its own, with an expression that ties the two together"
        )
    return _output(output.column, tuple(sorted([*output.axes, x.index(symbol)])), x)


def _own_row(output: Expression) -> tuple[Expression, ...]:
    if output.args != _symbols("x", len(output.args)):
        raise ValueError(
            "u can only be taken at the row's own x, with no substitution; pass other points as "
            "the rows of a fastnn.Term"
        )
    return output.args


def expressions_of(
    function: Callable[..., Any], inputs: int, outputs: int, targets: int
) -> list[Expression]:
    x, y = _symbols("x", inputs), _symbols("y", targets)
    u = tuple(_output(column, (), x) for column in range(outputs))
    sizes = f"x has {inputs}, u has {outputs} and y has {targets}"
    return symbolic.call(function, (x, u, y), sizes)


def formula_of(expressions: list[Expression], inputs: int, targets: int, use: Use) -> RowFormula:
    """The expressions as they are, or as a loss: the mean of their squares, or the only one."""
    x, y = _symbols("x", inputs), _symbols("y", targets)
    if use == "loss" and len(expressions) > 1:
        raise ValueError(
            f"a RowLoss must give one expression, got {len(expressions)}; add them up, or use "
            "LeastSquares"
        )
    reads = {symbol: Read("x", i) for i, symbol in enumerate(x)}
    reads |= {symbol: Read("y", i) for i, symbol in enumerate(y)}
    expressions, of_network = _without_functions(expressions)
    slopes = [_slopes(each, of_network) for each in expressions]
    for unneeded in _merge_seconds(of_network, expressions, slopes):
        reads[unneeded] = Read("zero", 0)
    used = set().union(*(each.free_symbols for each in expressions))
    reads = {symbol: read for symbol, read in (reads | of_network).items() if symbol in used}
    tape, listed = Tape(), tuple(read for read in reads.values() if read.source != "zero")
    loads = {read: tape.add(LOAD, i) for i, read in enumerate(listed)}
    write = Writer(tape, {symbol: loads.get(read, tape.zero) for symbol, read in reads.items()})
    values = tuple(map(write, expressions))
    if use == "values":
        return RowFormula(tuple(tape.steps), listed, targets, values)
    if not of_network:
        raise ValueError("the loss does not depend on the network's outputs, u")
    loss, factors = _mean_square(tape, values) if use == "squares" else (values[0], [tape.one])
    totals = dict.fromkeys(of_network.values(), tape.zero)
    for factor, own in zip(factors, slopes):
        for symbol in (symbol for symbol in own if symbol in of_network):
            read = of_network[symbol]
            totals[read] = tape.times(factor, write(own[symbol]), totals[read])
    return RowFormula(tuple(tape.steps), listed, targets, (loss,), tuple(totals.items()))


def _mean_square(tape: Tape, values: tuple[int, ...]) -> tuple[int, list[int]]:
    """That, and its slope in each value."""
    total = functools.reduce(lambda total, each: tape.times(each, each, total), values, tape.zero)
    slopes = [tape.times(each, tape.number(2 / len(values))) for each in values]
    return tape.times(total, tape.number(1 / len(values))), slopes


def _without_functions(
    expressions: list[Expression],
) -> tuple[list[Expression], dict[Expression, Read]]:
    """Puts a symbol in the place of each output and each derivative, and says what that reads."""
    found = {f for each in expressions for f in each.atoms(AppliedUndef) if hasattr(f, "axes")}
    symbols, reads = {}, {}
    for output in sorted(found, key=lambda each: (each.column, each.axes)):
        _own_row(output)
        symbols[output] = symbol = sympy.Symbol(f"<{output.name}>", real=True)
        reads[symbol] = Read("u", output.column, ((1.0, output.axes),) if output.axes else ())
    return [each.xreplace(symbols) for each in expressions], reads


def _slopes(expression: Expression, symbols: dict[Expression, Read]) -> dict[Any, Expression]:
    """Term by term, since each term of a long sum tends to hold few of the symbols."""
    terms = defaultdict(list)
    factor, rest = expression.as_coeff_Mul()
    for term in sympy.Add.make_args(rest):
        for symbol in sorted(term.free_symbols & symbols.keys(), key=symbols.__getitem__):
            terms[symbol].append(factor * term.diff(symbol))
    return {symbol: sympy.Add(*each) for symbol, each in terms.items()}


def _merge_seconds(
    reads: dict[Expression, Read], expressions: list[Expression], slopes: list[dict[Any, Any]]
) -> list[Expression]:
    """Joins second derivatives that only come in one fixed sum, as in a Laplacian.

    That is so if every slope in one is the same multiple of the slope in the other. The first of
    them then reads the sum. The others leave `reads`, and are returned: they count as 0.
    """
    jumps = [node for each in expressions for node in each.atoms(Relational, *symbolic.STEPS)]
    unseen = set().union(*(node.free_symbols for node in jumps))  # no slope shows their part
    leaders: dict[object, tuple[Expression, float]] = {}
    merged = []
    for symbol, (_, column, derivative) in list(reads.items()):
        if symbol in unseen or [len(axes) for _, axes in derivative] != [2]:
            continue
        own = [(i, *_split(each[symbol])) for i, each in enumerate(slopes) if symbol in each]
        if not (scale := own[0][1]):
            continue
        key = column, *((i, factor / scale, rest) for i, factor, rest in own)
        leader, its_scale = leaders.setdefault(key, (symbol, scale))
        if leader is not symbol:
            term = scale / its_scale, reads.pop(symbol).derivative[0][1]
            reads[leader] = reads[leader]._replace(derivative=(*reads[leader].derivative, term))
            merged.append(symbol)
    return merged


def _split(slope: Expression) -> tuple[float, Expression]:
    """A real factor, and the rest."""
    factor, rest = sympy.factor_terms(slope).as_independent(sympy.Symbol, as_Add=False)
    return (float(factor), rest) if factor.is_number and factor.is_real else (1.0, slope)
