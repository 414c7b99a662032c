import fastnn
from bench.equations import LOOK_EVERY, median_seconds, start


def model_of(sizes, seed, activation="tanh", **options):
    model, state = fastnn.mlp(sizes, activation=activation, seed=0, **options), {}
    for i, (weight, bias) in enumerate(start(sizes, seed)):
        state |= {f"{2 * i}.weight": weight.T, f"{2 * i}.bias": bias}
    model.load_state_dict(state)
    return model


def step(case, device):
    """The seconds of one Adam step through `fit`, and the mean loss of a first epoch."""
    (*data, steps), model = case.epoch(), model_of(case.sizes, 0, case.activation, device=device)
    data = [model._state.backend.from_host(each) for each in data]
    options = {"loss": fastnn.LeastSquares(case.equation), "batch_size": case.batch, "epochs": 1}
    (loss,) = model.fit(*data, shuffle=False, **options).loss
    return median_seconds(lambda: model.fit(*data, **options)) / steps, loss


def solve(problem, seed):
    (x, y, _), *others = problem.terms
    terms = [fastnn.Term(x, y, loss=fastnn.LeastSquares(equation)) for x, y, equation in others]
    options = {"loss": "mse", "terms": terms, "optimizer": fastnn.BFGS(), "epochs": LOOK_EVERY}
    model_of(problem.sizes, seed, precision="float64").fit(x, y, **options)
    model = model_of(problem.sizes, seed, precision="float64")
    return problem.seconds(lambda: model.fit(x, y, **options), model.predict)
