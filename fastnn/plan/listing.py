"""Operations as text, a line for each."""

from collections.abc import Iterable, Mapping

from fastnn.plan import operations as op
from fastnn.plan.inputs.lookups import Gather, Scatter
from fastnn.plan.operations import Operation, Tensor


class Names(dict[Tensor, str]):
    """Numbers tensors as they first come up."""

    def __missing__(self, tensor: Tensor) -> str:
        return self.setdefault(tensor, f"t{len(self)}")

    def of(self, tensors: Iterable[Tensor]) -> str:
        return ", ".join(self[tensor] for tensor in tensors)


def _options(operation: Operation) -> list[object]:
    match operation:
        case op.Load():
            return [operation.source]
        case op.Store():
            return [f"column {operation.column}"]
        case op.Constant():
            first = (f"{value:g}" for value in operation.values[:4])
            return [*first, *["..."] * (operation.out.width > 4)]
        case op.Parameter() | op.ParameterGradient():
            return [f"at {operation.slot.offset}"]
        case op.Derive():
            return [operation.activation.name, [i for i, t in enumerate(operation.results) if t]]
        case op.Evaluate():
            return [f"{len(operation.table)} steps"]
        case op.Product(affine=affine, transposed=transposed):
            return [f"W{affine.key}" + ".T" * transposed]
        case op.WeightGradient():
            return [f"W{operation.affine.key}", *["adds"] * operation.adds]
        case Gather() | Scatter():
            return [f"layer {operation.table.key}"]
        case op.Normalize():
            return [f"layer {operation.norm.key}", operation.kind.name.lower()]
        case op.NormGradient():
            return [f"layer {operation.norm.key}", *["learns"] * operation.learns]
        case op.Activate(neuron=neuron) | op.Slope(neuron=neuron):
            kept = getattr(operation, "kept", op.Kept.SLOPE)
            shown = neuron.activation and neuron.activation.name, neuron.dropout
            return [*filter(None, shown), *[f"by {kept.name.lower()}"] * (kept != op.Kept.SLOPE)]
        case op.Score():
            return [type(operation.loss).__name__]
        case op.Update():
            return [f"{len(operation.segments)} segments", *["clipped"] * operation.kind.clip]
    return []


def _call(operation: Operation, names: Mapping[Tensor, str]) -> str:
    if isinstance(operation, op.Fused):
        nested = {operation.first.writes[0]: _call(operation.first, names)}
        shown = {t: nested.get(t) or names[t] for t in operation.second.reads}
        return _call(operation.second, shown)
    if isinstance(operation, op.Polynomials):
        return ", ".join(_call(member, names) for member in operation.members)
    if isinstance(operation, op.Polynomial):
        return " + ".join(
            " ".join([f"{coefficient:g}"] * (coefficient != 1) + [names[x] for x in factors])
            for coefficient, factors in operation.terms
        )
    arguments = [*(names[tensor] for tensor in operation.reads), *_options(operation)]
    return f"{type(operation).__name__}({', '.join(map(str, arguments))})"


def line(operation: Operation, names: Names, freed: Iterable[Tensor] = ()) -> str:
    """Such as `t2 = Product(t1, W0)`. A fused operation is one call within another."""
    call, results, gone = _call(operation, names), names.of(operation.writes), names.of(freed)
    text = f"{results} = {call}" if results else call
    return f"{text:<64}  frees {gone}" if gone else text
