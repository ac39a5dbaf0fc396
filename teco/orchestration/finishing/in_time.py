"""Finishes a run within its time limit, as thoroughly as that allows. No check is ever left out."""

import contextlib

from teco.evaluation.evaluator import Evaluator
from teco.evaluation.runner.deadline import Deadline, OutOfTimeError
from teco.orchestration.budget import Budget
from teco.orchestration.context import OptimizationContext
from teco.orchestration.finishing.finisher import EmittedModule, Finisher
from teco.orchestration.finishing.no_gain import Cause

_MINUTES_WITHOUT_LIMIT = 10  # a wide guard has many corners, and a kernel that spills takes a minute for each
_HURRIED = (
    "the time limit left room for only the best candidate, with a guard that is not widened beyond the calls that "
    "ran. --resume with a higher limit gives the rest"
)
_SLOW = (
    f"the last checks were not done after {_MINUTES_WITHOUT_LIMIT} minutes, so only the best candidate is used, with "
    "a guard that is not widened beyond the calls that ran. --resume with --max-minutes gives the rest that much time"
)
_UNFINISHED = Cause("the time limit came before the last checks ended, so no candidate could be used")


def finish_in_time(context: OptimizationContext, evaluator: Evaluator, budget: Budget) -> EmittedModule:
    """Once time is short it secures a plain result, whose checks the thorough one then reuses."""
    deadline, secured, notes = evaluator.harness.pool.deadline, None, list[str]()
    is_unlimited = context.settings.max_minutes is None
    try:
        if not budget.is_short_of_time:  # how long widening takes is not known until it has been tried
            deadline.at = (Deadline.after(60 * _MINUTES_WITHOUT_LIMIT) if is_unlimited else budget.securing_begins).at
            with contextlib.suppress(OutOfTimeError):
                return Finisher(context, evaluator).finish()
        deadline.at = budget.securing_ends.at
        with contextlib.suppress(OutOfTimeError):
            secured, notes = _in_a_hurry(context, evaluator)
            if not is_unlimited:
                deadline.at = budget.end.at
                return Finisher(context, evaluator).finish()
    finally:
        deadline.at = None  # writing the files takes a few short jobs
    if not (secured and (is_unlimited or secured.plan.variants)):
        return Finisher(context, evaluator).unchanged([_UNFINISHED])
    for text in (*notes, _SLOW if is_unlimited else _HURRIED):
        context.note(text, until_resumed=True)
    return secured


def _in_a_hurry(context: OptimizationContext, evaluator: Evaluator) -> tuple[EmittedModule, list[str]]:
    """With its notes. A dispatcher takes more host time than a table, so what it loses is not lost for good."""
    with context.holding_back() as notes:
        return Finisher(context, evaluator, hurried=True).finish(), notes
