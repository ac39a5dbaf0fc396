"""The correctness checks: a candidate must do what the original does, wherever the original works.

`checks` plans the calls, at sizes from `sizing`. `baseline` runs the original on them, and `judging` compares the
candidate with that, within `tolerance` and by the rules of `reward_hacks`. `verifier` drives it all.

To add a check:
- a new input or sequence of calls: yield a `Check` from `CheckPlanner.variations` in checks.py;
- a rule on how a result was computed: yield a `Fault` from `reward_hack_faults` in reward_hacks.py.
A new kind of failure goes into `FaultKind` in records/verdict.py. Add a rewrite that the check catches to
tests/evaluation/verification/faulty.py.
"""
