"""The rules and passes, as seen in the plans that they give."""

import re

import pytest

import fastnn as nn
from fastnn.plan import lowering, passes
from fastnn.plan import operations as op
from fastnn.plan.network import Network
from fastnn.plan.passes import Fusion
from tests.helpers import ROOT
from tests.nn.test_against_reference import STACKS

OBJECTIVE = lowering.Objective(nn.MSE(), labels=False, weighted=True)
UPDATE = op.UpdateKind(nn.SGD().rule, clip=False)
PLANS = {
    "prediction": lowering.prediction,
    "evaluation": lambda network: lowering.evaluation(network, OBJECTIVE),
    "training": lambda network: training(network),
    "differentiation": lowering.differentiation,
    "jacobian": lowering.jacobian,
}


def training(network, **options):
    return lowering.training(network, OBJECTIVE, UPDATE, op.Statistics.TRACK, **options)


def test_the_architecture_page_shows_what_its_code_prints(capsys):
    page = (ROOT / "docs/architecture.md").read_text("utf-8")
    code, shown = (re.search(rf"```{kind}\n(.*?)```", page, re.S)[1] for kind in ("python", "text"))
    exec(code, {})
    first, pruned, fused, last = capsys.readouterr().out.split("\n\n")
    assert f"{first}\n\n{last}" == shown
    assert pruned.startswith("pruned:") and fused.startswith("fused:")


def test_the_files_that_the_pages_name_exist():
    text = "".join(
        (ROOT / f"docs/{page}.md").read_text("utf-8") for page in ("architecture", "gpu")
    )
    paths = {path.as_posix() for top in ("fastnn", "tests") for path in (ROOT / top).rglob("*")}
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", text)) - {"fastnn/"}
    assert len(named) > 30
    assert [n for n in named if not any(p.endswith(f"/{n.rstrip('/')}") for p in paths)] == []


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("kind", PLANS)
def test_any_fusions_read_each_tensor_between_its_one_write_and_its_release(stack, kind):
    plan = PLANS[kind](Network(tuple(STACKS[stack])))
    for fusions in map(Fusion, range((~Fusion(0)).value + 1)):
        released, written, freed = passes.release(passes.fuse(plan, fusions)), set(), set()
        for operation in released.operations:
            assert set(operation.reads) <= written - freed, released
            assert not written & set(operation.writes), released
            written |= set(operation.writes)
            freed |= set(released.frees[operation])
        assert len(released.every(op.Operation)) == len(plan.operations)


def test_nothing_goes_back_past_the_first_trained_segment():
    network = Network(nn.mlp([3, 4, 5, 2], norm="batch").layers)
    last = network.affines[-1]
    plan = training(network, segments=tuple(s for s in network.segments if s.slot == last.bias))
    assert [each.affine for each in plan.every(op.WeightGradient)] == [last]
    assert not plan.every(op.Slope | op.NormGradient)
    assert not any(each.slope for each in plan.every(op.Activate))
    assert len(plan.every(op.Normalize)) == 2


@pytest.mark.parametrize(("inputs", "outputs"), [(2, 7), (7, 2)])
def test_a_jacobian_takes_a_pass_for_each_of_the_fewer(inputs, outputs):
    plan = lowering.jacobian(Network(nn.mlp([inputs, 5, outputs]).layers))
    assert len(plan.every(op.Constant)) == 2
    assert len(plan.every(op.Product)) == 1 + 2 * 2  # the network's own output is not needed
    assert not plan.every(op.WeightGradient)


def test_a_tensor_with_two_readers_is_not_fused_away():
    plan = lowering.prediction(Network((nn.Linear(2, 3), nn.Residual(nn.Tanh()))))
    assert not [each for each in passes.fuse(plan, ~Fusion(0)).operations if len(each.parts) > 1]
