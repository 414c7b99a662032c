"""Puts the three matrix products of a `Linear` layer into a routine, shared out to move the least.

A cache line that one core writes after another has read it is the dearest thing in a step. So
either the rows of the batch stay with their parts and the weight travels, or, where the weight is
the larger, its rows stay with their parts (they are `resident`) and the activations travel.
"""

from collections.abc import Callable
from typing import NamedTuple

from fastnn.compiler.cpu.kernel import Kernel
from fastnn.compiler.cpu.pointers import ABSENT, NO_VIEWS, Matrix, Strided, Views
from fastnn.cpu.kernels import update
from fastnn.cpu.kernels.gemm.cells import Gemm
from fastnn.cpu.kernels.gemm.choice import Multiplier
from fastnn.cpu.kernels.gemm.slices import Slices, sum_slices
from fastnn.cpu.kernels.norms import batch_norm, weight_norm
from fastnn.cpu.runtime import sharing
from fastnn.cpu.runtime.routine import Routine
from fastnn.cpu.runtime.walker import BATCH_ROWS
from fastnn.cpu.runtime.workspace import Workspace
from fastnn.cpu.schedule.matrices import slot_address
from fastnn.formulas.optimizers import Rule
from fastnn.plan.backend import Buffers
from fastnn.plan.network import Affine
from fastnn.plan.operations import UpdateKind, WeightGradient
from fastnn.plan.parameters import ALIGNMENT

_FUSED_ROWS = 6  # in a batch: the update then works out each gradient as it needs it


class Factor(NamedTuple):
    """The slopes that a product is multiplied by, as the `factor` and `gate` of a `Gemm`."""

    values: Matrix = ABSENT
    gate: float = 0.0
    gaps: bool = False  # whether it may be 0 in many places


def _transpose(x: Matrix) -> Strided:
    return Strided(x.data, 1, x.pitch)


def add_column_sums(routine: Routine, x: Matrix, width: int, out: int) -> None:
    sums, moment = routine.space.doubles_per_part(width, 2)
    routine.add(batch_norm.sum_columns, batch_norm.Sums(x, ABSENT, ABSENT, sums, moment, width))
    routine.defer(batch_norm.sum_parts, batch_norm.Total(sums, out, width), 1)


class LinearSteps:
    """`update` is the one that takes the gradient straight from this stage, if any.

    `gathered` says whether the input comes straight from the user's data, and goes nowhere else.
    `zeros` says whether it may have many.
    """

    def __init__(
        self,
        space: Workspace,
        buffers: Buffers,
        rows: int,
        layer: Affine,
        update: UpdateKind | None,
        gathered: bool,
        zeros: bool,
    ) -> None:
        self._multiplier, self._zeros = Multiplier(space.dtype, buffers.precision, rows), zeros
        self._space, self._buffers, self._layer, self._parts = space, buffers, layer, space.parts
        slot = layer.weight
        self._rows, self._inputs, self._outputs = shape = rows, slot.rows, slot.width
        self._weight = Matrix(slot_address(buffers.parameters, slot), slot.pitch)
        if layer.magnitude:
            self._weight = Matrix(space.allocate(slot.size, space.dtype), slot.pitch)
        self._has_weight = not layer.magnitude
        plain = update is not None and not layer.magnitude
        # Whether nothing but the update needs the whole gradient.
        self._direct = plain and update is not None and not update.clip
        self.resident = plain and sharing.keeps_weight(*shape, space.parts, gathered)
        self._cuts = sharing.grid(rows, slot.width, slot.rows, space.parts, exchanges=True)
        self._views = NO_VIEWS
        self.gathers_columns = self.resident and gathered
        self.by_rows = not layer.magnitude  # whether a part ends with its own rows of the gradient
        self._slices: Slices | None = None  # the gradient, if the update is to add it up
        self._factors: tuple[Matrix, Matrix] | None = None  # or if the update is to work it out

    def borrow_input(self) -> Views:
        """Where the step that loads the input may point this layer's `forward` to it instead."""
        if not self.resident and self._cuts[1] == 1:
            self._views = self._space.views()
        return self._views

    def forward(self, routine: Routine, x: Matrix, out: Matrix) -> None:
        bias = slot_address(self._buffers.parameters, self._layer.bias)
        a, weight, n, k = Strided(*x, 1), Strided(*self._weight, 1), self._outputs, self._inputs
        product = Gemm(a=a, b=weight, c=out, m=BATCH_ROWS, n=n, k=k, bias=bias)
        self._work_out_weight(routine)
        if not self.resident:
            product = product.cut(*self._cuts)._replace(views=self._views)
            self._project(routine, product, self._zeros)
            return
        if not self.gathers_columns:
            routine.open_rows(x)
        slices, spacing = self._space.slices(self._parts, self._rows, out.pitch)
        product = product._replace(c=slices, k_cuts=self._parts, spacing=spacing)
        self._multiply(routine.add, product, self._zeros)
        routine.barrier()
        routine.add(sum_slices, Slices(slices, spacing, self._parts, out, n))

    def learn(
        self, routine: Routine, gradient: WeightGradient, x: Matrix, dz: Matrix, goes_on: bool
    ) -> tuple[Matrix, ...]:
        """The parameters' gradients. Returns the matrices that deferred steps will still read."""
        parts, m, n = self._parts, self._inputs, self._outputs
        assert parts == 1 or not gradient.adds
        if dbias := slot_address(self._buffers.gradients, gradient.affine.bias):
            add_column_sums(routine, dz, n, dbias)
        out = Matrix(slot_address(self._buffers.gradients, self._layer.weight), self._weight.pitch)
        product = Gemm(a=_transpose(x), b=Strided(*dz, 1), c=out, m=m, n=n, k=BATCH_ROWS)
        product = product._replace(adds=gradient.adds)
        depth = 1 if self.resident else sharing.depth_cuts(m, n, self._rows, parts)
        if depth > 1:  # each part multiplies its own rows now, and the results are added later
            slices, spacing = self._space.slices(depth, m, out.pitch)
            product = product._replace(c=slices, k_cuts=depth, spacing=spacing)
            self._multiply(routine.add, product, self._zeros)
            total = Slices(slices, spacing, depth, out, n)
            if self._direct and depth == parts:
                self._slices = total
            else:
                routine.defer(sum_slices, total, m)
            return ()
        fused = self._direct and self._rows <= _FUSED_ROWS
        cuts = (parts, 1) if self.resident or fused else sharing.grid(m, n, self._rows, parts)
        product = product.cut(*cuts)
        self.by_rows &= cuts[1] == 1
        self._space.share(dz)
        if not self.gathers_columns:
            self._space.share(x)
        if fused:
            self._factors = x, dz
            if self.resident and goes_on:  # `backward` counts on this
                routine.barrier()
            return x, dz
        if parts == 1 or (self.resident and goes_on):  # `backward` needs this barrier anyway
            routine.barrier()
            self._multiply(routine.add, product, self._zeros)
            return ()
        self._multiply(routine.defer, product, self._zeros)
        return x, dz

    def backward(
        self, routine: Routine, dz: Matrix, zeros: bool, dx: Matrix, slope: Factor
    ) -> None:
        """The input's gradient, times `slope`. `zeros` says whether `dz` may have many."""
        m, n, parts = self._inputs, self._outputs, self._parts
        self._work_out_weight(routine)
        shared = sharing.grid(self._rows, m, n, parts, exchanges=True)
        cuts = (1, parts) if self.resident else shared
        product = Gemm(a=Strided(*dz, 1), b=_transpose(self._weight), c=dx, m=BATCH_ROWS, n=m, k=n)
        product = product.cut(*cuts)._replace(factor=slope.values, gate=slope.gate)
        self._project(routine, product, zeros, slope.gaps, waits=not self.resident)

    def finish(self, routine: Routine) -> None:
        """What is left once the deferred steps are in."""
        if self._layer.magnitude:
            gradients, layer = self._buffers.gradients, self._layer
            routine.barrier()
            dweight = slot_address(gradients, layer.weight)
            dmagnitude = slot_address(gradients, layer.magnitude)
            self._reparametrize(routine, weight_norm.backward, dweight, dmagnitude)

    def apply(self, routine: Routine, rule: Rule, record: update.Apply) -> None:
        """Appends the weight's update, for which `record` has the whole gradient."""
        record = record._replace(travels=record.travels and not self.resident)
        if self._slices:
            first, spacing, cuts, *_ = self._slices
            record = record._replace(gradients=first.data, spacing=spacing, cuts=cuts)
        if self._factors:
            x, dz = self._factors
            # It goes a whole row at a time, which may not fit the scratch that `travels` uses.
            record = record._replace(x=x, dz=dz, width=self._outputs, travels=False)
        routine.add(update.update(rule, bool(self._factors)), record, self._inputs)

    def _work_out_weight(self, routine: Routine) -> None:
        if not self._has_weight:
            self._reparametrize(routine, weight_norm.forward, self._weight.data, 0)
            routine.barrier()
        self._has_weight = True

    def _reparametrize(self, routine: Routine, kernel: Kernel, out: int, dmagnitude: int) -> None:
        layer, pitch = self._layer, self._weight.pitch
        v, g = (slot_address(self._buffers.parameters, s) for s in (layer.weight, layer.magnitude))
        direction, result = Matrix(v, pitch), Matrix(out, pitch)
        record = weight_norm.Columns(direction, g, result, dmagnitude, self._inputs)
        routine.add(kernel, record, pitch // ALIGNMENT)

    def _multiply(self, append: Callable[..., None], product: Gemm, *hints: bool) -> None:
        for step in self._multiplier.steps(product, *hints):
            append(*step)

    def _project(
        self,
        routine: Routine,
        product: Gemm,
        zeros: bool,
        gaps: bool = False,
        waits: bool = True,
    ) -> None:
        """A product with the batch's rows. Cut by columns, it touches other parts' rows."""
        if product.n_cuts > 1:
            for matrix in (product.a, product.c, product.factor):
                self._space.share(matrix)
            if waits:
                routine.barrier()
        self._multiply(routine.add, product, zeros, gaps)
        if product.n_cuts > 1:
            routine.barrier()
