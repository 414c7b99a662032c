"""Trains an estimator's networks.

`rows` cuts the folds, `recipes` says how each network is trained, and `running` trains them all.
From their outputs on held-out rows, `weighing` gives their weights. `importances` comes last.
"""
