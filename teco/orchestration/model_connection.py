"""A run's connection to its model, if it has one. The clients take seconds to import, so they load late."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from teco.agents.optimizer.strategist import Strategist
from teco.llm.settings import ModelSettings, Price, parse_extra_body
from teco.llm.spending import Spending
from teco.orchestration.budget import Budget, spending_of
from teco.orchestration.context import OptimizationContext
from teco.records.errors import ModelError
from teco.records.run.journal import RunSettings
from teco.records.run.model_calls import Exchange, Usage
from teco.records.run.state import RunState
from teco.tools.example_search import ExampleSearch

if TYPE_CHECKING:
    from teco.llm.client import ChatModel


def model_settings(settings: RunSettings) -> ModelSettings | None:
    if settings.model is None:
        return None
    price = Price.parse(settings.price) if settings.price else None
    return ModelSettings(
        settings.model,
        settings.base_url,
        price=price,
        timeout_s=settings.timeout,
        max_output_tokens=settings.reply_tokens,
        reasoning_effort=settings.reasoning_effort,
        extra_body=parse_extra_body(settings.extra_body) if settings.extra_body else {},
    )


class ModelConnection:
    """Gives a run its model, journals every exchange, and answers from the journal on resume and replay."""

    def __init__(
        self,
        settings: RunSettings,
        earlier: RunState | None = None,
        *,
        offline: bool = True,
        needs_endpoint: bool = True,
        spending: Spending | None = None,
    ) -> None:
        """Requests that `earlier` made are answered from it. If `offline`, no others are answered."""
        self._settings = settings
        self._recorded = dict(earlier.exchanges) if earlier else {}
        self._offline = offline and earlier is not None
        self.spending = spending or spending_of(settings, earlier.usage if earlier and not offline else None)
        self._needs_endpoint = needs_endpoint and not self._offline
        self._early: list[Exchange] = []  # made before there was a journal
        self._on_exchange: Callable[[Exchange], None] = self._early.append
        self._budget: Budget | None = None
        self._model: ChatModel | None = None

    def preflight(self) -> None:
        if not (chosen := model_settings(self._settings)):
            return
        from teco.llm.client import connect

        self._model = connect(
            chosen,
            recorded=self._recorded | {exchange.key: exchange for exchange in self._early},
            on_exchange=lambda exchange: self._on_exchange(exchange),
            before_call=self._before_call,
            spending=self.spending,
        )
        if self._needs_endpoint and not self._early:  # a link that is opened again has been tried already
            self._model.preflight()

    def agent(
        self,
        context: OptimizationContext,
        budget: Budget,
        search_docs: Callable[[str], str],
        examples: ExampleSearch | None = None,
    ) -> Strategist | None:
        if self._model is None:
            return None
        from teco.agents.optimizer.agent import OptimizerAgent

        for exchange in self._early:
            context.record(exchange)
        self._on_exchange, self._budget = context.record, budget
        return OptimizerAgent(self._model, context.observer.agent_step, search_docs, context.record, examples)

    @property
    def early_usage(self) -> Usage:
        """Of the calls made before the run began, such as those that draft its spec."""
        return sum((exchange.usage for exchange in self._early), Usage())

    @property
    def live_model(self) -> "ChatModel | None":
        return None if self._offline else self._model

    def close(self) -> None:
        if self._model:
            self._model.close()

    def _before_call(self) -> None:
        if self._offline:
            raise ModelError("the journal has no reply to this request")
        if self._budget:
            self._budget.before_model_call()
