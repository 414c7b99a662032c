"""Puts the three matrix products of a `Linear` layer into a routine, shared out to move the least.

A cache line that one core writes after another has read it is the dearest thing in a step. So
either the rows of the batch stay with their parts and the weight travels, or, where the weight is
the larger, its rows stay with their parts (they are `resident`) and the activations travel.
"""

from fastnn.cpu import gemm, sharing
from fastnn.cpu.pointers import Matrix, Strided
from fastnn.cpu.routine import Routine
from fastnn.cpu.walker import BATCH_ROWS
from fastnn.cpu.workspace import Workspace


class AffineSteps:
    """`shape` is the batch's rows, the inputs and the outputs. `weight` is `(inputs, outputs)`.

    `updated` says whether an update follows in the same pass, and `gathered` whether the input
    comes straight from the user's data.
    """

    def __init__(
        self,
        space: Workspace,
        weight: Matrix,
        shape: tuple[int, int, int],
        updated: bool,
        gathered: bool,
    ) -> None:
        self._space, self._weight, self._parts = space, weight, space.parts
        self._rows, self._inputs, self._outputs = shape
        self.resident = updated and sharing.keeps_weight(*shape, space.parts, gathered)
        self.gathers_columns = self.resident and gathered
        self.by_rows = True  # whether each part ends up with its own rows of the weight's gradient
        self.slices: gemm.Slices | None = None  # the gradient, if the update is to add it up

    def forward(self, routine: Routine, x: Matrix, bias: int, out: Matrix) -> None:
        a, b, n, k = Strided(*x, 1), Strided(*self._weight, 1), self._outputs, self._inputs
        if not self.resident:
            cuts = sharing.grid(self._rows, n, self._parts)
            self._project(routine, gemm.Product(a, b, out, bias, BATCH_ROWS, n, k, *cuts, 1))
            return
        if not self.gathers_columns:
            self._space.share(x)
            routine.barrier()
        slices, spacing = self._space.slices(self._parts, self._rows, out.pitch)
        product = gemm.Product(a, b, slices, bias, BATCH_ROWS, n, k, 1, 1, self._parts, spacing)
        routine.add(gemm.multiply, product, self._parts)
        routine.barrier()
        routine.add(gemm.sum_slices, gemm.Slices(slices, spacing, self._parts, out, n))

    def backward(
        self, routine: Routine, x: Matrix, dz: Matrix, dweight: int, dx: Matrix | None, sums: bool
    ) -> tuple[Matrix, ...]:
        """Returns the matrices that deferred steps will still read.

        Without `sums`, a gradient in slices is left as `self.slices`.
        """
        parts, m, n = self._parts, self._inputs, self._outputs
        a, b = Strided(x.data, 1, x.pitch), Strided(*dz, 1)
        out, held = Matrix(dweight, self._weight.pitch), False
        depth = 1 if self.resident else sharing.depth_cuts(m, n, self._rows, parts)
        if depth > 1:  # each part multiplies its own rows now, and the results are added later
            slices, spacing = self._space.slices(depth, m, out.pitch)
            product = gemm.Product(a, b, slices, 0, m, n, BATCH_ROWS, 1, 1, depth, spacing)
            routine.add(gemm.multiply, product, depth)
            total = gemm.Slices(slices, spacing, depth, out, n)
            if sums or depth > parts:
                routine.defer(gemm.sum_slices, total, m)
            else:
                self.slices = total
        else:
            cuts = (parts, 1) if self.resident else sharing.grid(m, n, parts)
            product = gemm.Product(a, b, out, 0, m, n, BATCH_ROWS, *cuts, 1)
            self._space.share(dz)
            if not self.gathers_columns:
                self._space.share(x)
            self.by_rows, held = cuts[1] == 1, parts > 1 and not (self.resident and dx)
            if held:
                routine.defer(gemm.multiply, product, parts)
            else:
                routine.barrier()
                routine.add(gemm.multiply, product, parts)
        if dx:
            cuts = (1, parts) if self.resident else sharing.grid(self._rows, m, parts)
            transposed = Strided(self._weight.data, 1, self._weight.pitch)
            product = gemm.Product(b, transposed, dx, 0, BATCH_ROWS, m, n, *cuts, 1)
            self._project(routine, product, waits=not self.resident)
        return (x, dz) if held else ()

    def _project(self, routine: Routine, product: gemm.Product, waits: bool = True) -> None:
        """A product with the batch's rows. Cut by columns, it touches other parts' rows."""
        if product.n_cuts > 1:
            self._space.share(product.a)
            self._space.share(product.c)
            if waits:
                routine.barrier()
        routine.add(gemm.multiply, product, self._parts)
        if product.n_cuts > 1:
            routine.barrier()
