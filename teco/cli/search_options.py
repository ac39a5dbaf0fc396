"""The search's size and limits, which `optimize` and `bench` share."""

from typing import Annotated

from teco.cli.options import setting

Iterations = Annotated[int | None, setting("ITERATIONS", "Rounds of the search. Default: 3.", min=0, max=100)]
Beam = Annotated[int | None, setting("BEAM", "Strategies per round. Default: 3.", min=1, max=16)]
Trials = Annotated[
    int | None, setting("TRIALS", "Tuning trials per strategy. Default: 20, or 8 on a virtual GPU.", min=0, max=1000)
]
MaxCost = Annotated[float | None, setting("MAX_COST", "Make no model call beyond this many dollars a file.", min=0)]
MaxTokens = Annotated[int | None, setting("MAX_TOKENS", "Make no model call beyond this many tokens a file.", min=0)]
MaxMinutes = Annotated[
    float | None, setting("MAX_MINUTES", "Then stop a file's search, check the best so far and emit it.", min=0)
]
Seed = Annotated[int | None, setting("SEED", "Of the tuner and the inputs. Default: 0.", min=0, max=2**31)]
Recall = Annotated[bool | None, setting("RECALL", "Start from what the store knows. Default: yes.")]
Cluster = Annotated[str | None, setting("CLUSTER", "Run evaluations on this Ray cluster.", metavar="ADDRESS")]
