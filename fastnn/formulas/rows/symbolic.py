"""Calls a user's function on SymPy's symbols, and puts its expressions on a tape."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy

from fastnn.formulas.rows import tape as t
from fastnn.formulas.rows.tape import Tape

Expression = Any

MOST_OPERATIONS = 20_000  # in what a function gives, written out
MOST_NESTING = 64
_LONGEST_PRODUCT = 64  # a higher power is not multiplied out

_CODES = {
    sympy.exp: t.EXP, sympy.log: t.LOG, sympy.Abs: t.ABS, sympy.floor: t.FLOOR,
    sympy.sin: t.SIN, sympy.cos: t.COS, sympy.tan: t.TAN,
    sympy.asin: t.ASIN, sympy.acos: t.ACOS, sympy.atan2: t.ATAN2,
    sympy.sinh: t.SINH, sympy.cosh: t.COSH, sympy.tanh: t.TANH,
    sympy.asinh: t.ASINH, sympy.acosh: t.ACOSH, sympy.atanh: t.ATANH,
    sympy.erf: t.ERF, sympy.erfc: t.ERFC, sympy.loggamma: t.LOG_GAMMA,
    sympy.StrictLessThan: t.LESS, sympy.Equality: t.EQUAL, sympy.ITE: t.SELECT,
}  # fmt: skip
_RECIPROCALS = {
    sympy.sec: t.COS, sympy.csc: t.SIN, sympy.cot: t.TAN,
    sympy.sech: t.COSH, sympy.csch: t.SINH, sympy.coth: t.TANH,
}  # fmt: skip
# These are constant but for their jumps, which count as having no slope.
STEPS = sympy.sign, sympy.floor, sympy.ceiling, sympy.Heaviside, sympy.DiracDelta


def call(function: Callable[..., Any], arguments: Iterable[Any], sizes: str) -> list[Expression]:
    """What `function` gives, as a list. `sizes` says what it gets, for an error about that."""
    try:
        result = function(*arguments)
    except (IndexError, TypeError, ValueError, AttributeError) as error:
        if remedy := _remedy(error, sizes):
            raise type(error)(f"the function `{name_of(function)}` {remedy}") from error
        raise
    expressions = [_expression(each) for each in sympy.flatten([_listed(result)])]
    if not expressions:
        raise ValueError(f"the function `{name_of(function)}` gives no expression")
    _check_size(expressions)
    return [each.replace(_is_undone, lambda d: d.doit()) for each in expressions]


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _remedy(error: Exception, sizes: str) -> str | None:
    text = str(error)
    if isinstance(error, IndexError) or "to unpack" in text:
        return f"takes other values than there are ({text}): {sizes}"
    if "truth value" in text:
        return (
            "has an `if`, `max` or `min` on a symbol; use sympy.Piecewise((a, condition), "
            "(b, True)), sympy.Max or sympy.Min"
        )
    if any(sign in text for sign in ("ufunc", "Cannot convert", "no attribute 'sqrt'")):
        return (
            "calls a function of NumPy or math on a symbol; use SymPy's, such as sympy.sin or "
            "sympy.exp"
        )
    return None


def _listed(result: Any) -> Any:
    return list(result) if hasattr(result, "__next__") else result


def _expression(value: Any) -> Expression:
    try:
        found = sympy.sympify(value, strict=True)  # which never parses text
    except sympy.SympifyError:
        found = None
    if not isinstance(found, sympy.Expr):
        hint = "; for an equation, give lhs - rhs" if isinstance(found, sympy.Basic) else ""
        kind = type(value).__name__
        raise TypeError(f"the function must give SymPy expressions or numbers, got a {kind}{hint}")
    return found


def _is_undone(node: Expression) -> bool:
    return isinstance(node, sympy.Derivative) and not isinstance(node.expr, STEPS)


def _check_size(expressions: list[Expression]) -> None:
    """Visits each shared part once, where SymPy would take as long as writing it out."""
    known: dict[int, tuple[int, int]] = {}

    def measure(node: Expression, level: int) -> tuple[int, int]:
        if id(node) not in known and level <= MOST_NESTING:
            inner = () if hasattr(node, "axes") else node.args  # an output counts as one operand
            sizes, depths = zip((1, -1), *(measure(each, level + 1) for each in inner))
            known[id(node)] = sum(sizes), 1 + max(depths)
        if level + known.get(id(node), (0, 0))[1] > MOST_NESTING:
            raise ValueError(f"an expression may nest at most {MOST_NESTING} deep")
        return known[id(node)]

    if (size := sum(measure(each, 0)[0] for each in expressions)) > MOST_OPERATIONS:
        raise ValueError(
            f"the expressions may have {MOST_OPERATIONS:,} operations and operands in all, but "
            f"have {size:,}; pass what does not depend on the network as columns of y"
        )


class Writer:
    """Puts expressions on a tape. `symbols` has the value of each symbol that they may hold."""

    def __init__(self, tape: Tape, symbols: Mapping[Expression, int]) -> None:
        self._tape, self._known = tape, dict(symbols)
        self.absorbs = False  # whether a product with 0 is 0, even if a factor has overflowed

    def __call__(self, node: Expression) -> int:
        if node not in self._known:
            self._known[node] = self._value(node)
        return self._known[node]

    def _value(self, node: Expression) -> int:
        tape = self._tape
        if node is sympy.true or node is sympy.false:
            return tape.number(bool(node))
        if node.is_Symbol:
            raise ValueError(
                f"the expression has the symbol {str(node)[:40]!r}, which has no value; use a "
                "number, or for one that is to be learned, a fastnn.Constants layer"
            )
        if isinstance(node, sympy.Expr) and not node.args:
            if not (node.is_extended_real or node is sympy.nan):
                raise ValueError(f"an expression must be real, but has {node}")
            return tape.number(float(node))
        match node:
            case sympy.Add():
                return self._sum(node.args)
            case sympy.Mul():
                return self._product(node.args)
            case sympy.Pow():
                return self._power(*node.args)
            case sympy.Piecewise():
                value = tape.number(float("nan"))
                for branch, condition in reversed(node.args):
                    value = tape.add(t.SELECT, self(condition), self(branch), value)
                return value
            case sympy.Subs(expr=sympy.Derivative(expr=inner)) | sympy.Derivative(expr=inner):
                if isinstance(inner, STEPS):
                    return tape.zero
            case sympy.polygamma(args=(order, x)) if order == 0:
                return tape.add(t.DIGAMMA, self(x))
            case sympy.DiracDelta() | sympy.im():
                return tape.zero
            case sympy.sinc():
                return self(node.rewrite(sympy.sin))
        return self._function(type(node), node.args)

    def _sum(self, terms: Iterable[Expression]) -> int:
        total = self._tape.zero
        for term in terms:
            factor, rest = term.as_coeff_Mul()
            total = self._tape.times(self(factor), self(rest), total)
        return total

    def _product(self, factors: Iterable[Expression]) -> int:
        values, tape = map(self, factors), self._tape
        return functools.reduce(
            functools.partial(tape.add, t.ABSORB) if self.absorbs else tape.times, values
        )

    def _power(self, base: Expression, exponent: Expression) -> int:
        tape, x = self._tape, self(base)
        halves = 2 * float(exponent) if exponent.is_Number else 0.5
        if not halves.is_integer() or abs(halves) > 2 * _LONGEST_PRODUCT:
            return tape.add(t.POWER, x, self(exponent))
        whole, half = divmod(abs(int(halves)), 2)
        value = tape.add(t.SQRT, x) if half else tape.one
        while whole:
            value = tape.times(value, x) if whole & 1 else value
            x, whole = tape.times(x, x), whole >> 1
        return tape.add(t.DIVIDE, tape.one, value) if halves < 0 else value

    def _function(self, kind: Any, arguments: tuple[Expression, ...]) -> int:
        tape = self._tape
        add, minus, zero, one = tape.add, tape.minus, tape.zero, tape.one

        def less(a: int, b: int) -> int:
            return add(t.LESS, a, b)

        def fold(combine: Callable[[int, int], int]) -> Callable[..., int]:
            return lambda *values: functools.reduce(combine, values)

        def pick(a: int, b: int, first: int) -> int:
            """`a` if it is `first` or NaN, and otherwise `b`."""
            return add(t.SELECT, add(t.EQUAL, a, a), add(t.SELECT, first, a, b), a)

        others: dict[Any, Callable[..., int]] = {
            sympy.re: lambda a: a,
            sympy.conjugate: lambda a: a,
            sympy.atan: lambda a: add(t.ATAN2, a, one),
            sympy.sign: lambda a: minus(less(zero, a), less(a, zero)),
            sympy.ceiling: lambda a: minus(zero, add(t.FLOOR, minus(zero, a))),
            sympy.Heaviside: lambda a, b: tape.times(add(t.EQUAL, a, zero), b, less(zero, a)),
            sympy.Max: fold(lambda a, b: pick(a, b, less(b, a))),
            sympy.Min: fold(lambda a, b: pick(a, b, less(a, b))),
            sympy.StrictGreaterThan: lambda a, b: less(b, a),
            sympy.LessThan: lambda a, b: minus(one, less(b, a)),
            sympy.GreaterThan: lambda a, b: minus(one, less(a, b)),
            sympy.Unequality: lambda a, b: minus(one, add(t.EQUAL, a, b)),
            sympy.Not: lambda a: minus(one, a),
            sympy.And: fold(tape.times),
            sympy.Or: fold(lambda a, b: add(t.SELECT, a, a, b)),
        }
        if kind in _CODES:
            return add(_CODES[kind], *map(self, arguments))
        if kind in _RECIPROCALS:
            return add(t.DIVIDE, one, add(_RECIPROCALS[kind], self(arguments[0])))
        if kind in others:
            return others[kind](*map(self, arguments))
        raise ValueError(
            f"an expression cannot hold {kind.__name__[:40]}; it may have arithmetic, exp, log, "
            "trigonometric and hyperbolic functions, erf, loggamma, Abs, Max, Min and Piecewise"
        )


def scalar(function: Callable[..., Any], arguments: int, order: int) -> tuple[Tape, list[int]]:
    """A function of one or two numbers, and its derivatives in the first up to `order`."""
    tape, symbols = Tape(), sympy.symbols("x y", real=True)[:arguments]
    expression, *others = call(function, symbols, "each of its arguments is one number")
    if others:
        raise ValueError(f"the function `{name_of(function)}` must give one expression")
    write = Writer(tape, {symbol: tape.add(t.LOAD, i) for i, symbol in enumerate(symbols)})
    values = [write(expression)]
    # The slope of 1 / (1 + exp(-x)) is exp(-x) / (1 + exp(-x))**2, which far out is inf * 0.
    write.absorbs = True
    for _ in range(order):
        expression = expression.diff(symbols[0])
        _check_size([expression])
        values.append(write(expression))
    return tape, values
