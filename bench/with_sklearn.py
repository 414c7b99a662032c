"""scikit-learn's MLP as a contender to the estimators."""

from sklearn import neural_network


def estimator(kind, **options):
    return getattr(neural_network, kind)(**options)
