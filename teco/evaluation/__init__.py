"""The evaluator: deterministic code that decides whether a candidate is correct, and whether it is faster.

`opening.open_evaluator` gives an `Evaluator`. It checks with verification/, confirms gains with timing/, and sends
its jobs through `harness` to the worker processes of runner/.
"""
