"""Keeps the module paths and names of released versions importable. When you move or rename one, add it to MOVES."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType


class _Move:
    """A module's new path, if it has one, and what its names are now: `Name`, or `module:Name` in another module."""

    def __init__(self, module: str | None = None, /, **names: str) -> None:
        self.module, self.names = module, names


MOVES = {
    "": _Move(Answer="NodeReply"),
    "agents.conversation": _Move("agents.tool_loop"),
    "agents.dialect": _Move("llm.providers"),
    "agents.drafter": _Move("agents.spec_drafter.agent", Draft="SpecDraft"),
    "agents.endpoint": _Move("llm.endpoint"),
    "agents.experimenter": _Move(
        "agents.experimenter.agent", Arm="ExperimentArm", Design="ExperimentDesign", Observation="ExperimentOutcome"
    ),
    "agents.learner": _Move("agents.learner.agent"),
    "agents.learner_patterns": _Move("agents.learner.extraction"),
    "agents.learner_task": _Move("agents.learner.task", Studying="StudyTask"),
    "agents.model": _Move("llm.client"),
    "agents.optimizer": _Move("agents.optimizer.agent"),
    "agents.planning": _Move("agents.optimizer.planning", Proposing="ProposeTask", Reviewing="ReviewTask"),
    "agents.prices": _Move("llm.prices"),
    "agents.reflector": _Move("agents.reflector.agent"),
    "agents.reflector_faults": _Move("agents.reflector.fault_lessons"),
    "agents.reflector_speed": _Move("agents.reflector.speed_lessons", Claim="SpeedClaim"),
    "agents.reflector_task": _Move("agents.reflector.task", Reflecting="ReflectTask"),
    "agents.replies": _Move("llm.replies"),
    "agents.settings": _Move("llm.settings"),
    "agents.strategist": _Move(
        "agents.optimizer.strategist", ModelError="records.errors:ModelError", Draft="CandidateDraft"
    ),
    "agents.writing": _Move("agents.optimizer.writing", Writing="WriteTask"),
    "cli.examine": _Move("cli.check_and_profile"),
    "cli.service": _Move("cli.mcp_and_doctor"),
    "dispatch": _Move(Plan="DispatchPlan", Sample="BoundarySample"),
    "dispatch.assembly": _Move("dispatch.codegen.assembly", Names="DispatcherNames", Assembly="ModuleLayout"),
    "dispatch.conditions": _Move(Facts="CallProperties"),
    "dispatch.definitions": _Move(
        "source.definitions",
        Function="source.statements:Function",
        split_lines="source.splicing:split_lines",
        Import="source.statements:Import",
        Statement="source.statements:Statement",
    ),
    "dispatch.dispatcher": _Move("dispatch.codegen.dispatcher"),
    "dispatch.emit": _Move("dispatch.codegen.emit"),
    "dispatch.formatting": _Move("dispatch.codegen.formatting"),
    "dispatch.merging": _Move("dispatch.codegen.merging"),
    "dispatch.patch": _Move("dispatch.codegen.patch"),
    "dispatch.plan": _Move(Sample="BoundarySample", Form="CallStructure", Plan="DispatchPlan"),
    "dispatch.public": _Move("dispatch.codegen.entry_point"),
    "dispatch.renaming": _Move("source.renaming"),
    "dispatch.reshaping": _Move("dispatch.nearby_calls"),
    "dispatch.spelling": _Move("dispatch.condition_code", Speller="ConditionWriter"),
    "dispatch.standalone": _Move("dispatch.codegen.emitted_tests"),
    "dispatch.tree": _Move("dispatch.decision_tree"),
    "evaluation.baseline": _Move("evaluation.verification.baseline"),
    "evaluation.between": _Move("evaluation.timing.between_cases"),
    "evaluation.cards": _Move("evaluation.runner.gpus", CardLost="GpuLost", Cards="GpuScheduler"),
    "evaluation.checks": _Move("evaluation.verification.checks"),
    "evaluation.cluster": _Move("evaluation.runner.cluster"),
    "evaluation.cluster.driver": _Move("evaluation.runner.cluster.driver"),
    "evaluation.cluster.luggage": _Move("evaluation.runner.cluster.file_sync", Luggage="FileSync"),
    "evaluation.cluster.node": _Move("evaluation.runner.cluster.node", Node="NodeActor"),
    "evaluation.cluster.parcels": _Move(
        "evaluation.runner.cluster.messages", Request="NodeRequest", Answer="NodeReply"
    ),
    "evaluation.conduct": _Move("evaluation.verification.reward_hacks", Precedent="OriginalBehaviour"),
    "evaluation.confirmation": _Move("evaluation.timing.confirmation"),
    "evaluation.evaluator": _Move(Answers="EvaluationCache"),
    "evaluation.interface": _Move(Judge="SourceEvaluator"),
    "evaluation.judging": _Move("evaluation.verification.judging", Trial="CheckOutcome", Judging="CandidateJudge"),
    "evaluation.on_card": _Move("evaluation.verification.real_gpu"),
    "evaluation.opening": _Move(
        Setup="EvaluatorSetup",
        open_harness="evaluation.machine:open_harness",
        read_environment="evaluation.machine:read_environment",
        choose_device="evaluation.machine:choose_device",
    ),
    "evaluation.own_tests": _Move("evaluation.project_tests"),
    "evaluation.pool": _Move("evaluation.runner.pool", Limits="JobLimits", Outcome="JobOutcome"),
    "evaluation.sanitizer": _Move("evaluation.verification.sanitizer"),
    "evaluation.sizing": _Move("evaluation.verification.sizing"),
    "evaluation.statistics": _Move("evaluation.timing.statistics"),
    "evaluation.tolerance": _Move("evaluation.verification.tolerance"),
    "evaluation.verifier": _Move("evaluation.verification.verifier"),
    "evaluation.yardstick": _Move("evaluation.timing.normalisation", Yardstick="TimeNormaliser"),
    "hardware.calibration": _Move(ModelError="CostModelError"),
    "knowledge.cache": _Move("knowledge.storage.cache", Cache="LocalCache"),
    "knowledge.configs": _Move("knowledge.retrieval.configs", Observation="ConfigHistory"),
    "knowledge.files": _Move(
        "knowledge.storage.files",
        write_atomically="records.files:write_atomically",
        is_partial="records.files:is_partial",
    ),
    "knowledge.formats": _Move("knowledge.storage.formats"),
    "knowledge.index": _Move("knowledge.storage.index", Problem="SkippedFile", Index="StoreIndex"),
    "knowledge.ledger": _Move("knowledge.storage.run_index", Ledger="RunIndex"),
    "knowledge.markdown": _Move("knowledge.storage.markdown", Document="MarkdownFile"),
    "knowledge.patterns": _Move("knowledge.storage.patterns"),
    "knowledge.query": _Move("knowledge.retrieval.query", Idea="StarterIdea"),
    "knowledge.ranking": _Move("knowledge.retrieval.ranking", Factors="ScoreFactors", Result="RankedResult"),
    "knowledge.recall": _Move("knowledge.retrieval.recall"),
    "knowledge.schema": _Move(Trial="StoredTrial"),
    "knowledge.similarity": _Move("knowledge.retrieval.similarity"),
    "knowledge.store": _Move(Contents="StoreContents"),
    "knowledge.writer": _Move("knowledge.storage.writer", Writer="StoreWriter"),
    "mcp.calls": _Move(Reporter="ProgressReporter", Desk="SessionHolder"),
    "orchestration.bench": _Move("commands.bench.suite"),
    "orchestration.bench_files": _Move("commands.bench.files"),
    "orchestration.bench_run": _Move("commands.bench.file_run"),
    "orchestration.brief": _Move("agents.optimizer.brief"),
    "orchestration.capture": _Move("commands.capture"),
    "orchestration.change": _Move("orchestration.finishing.file_change", Files="EmittedFiles", Change="FileChange"),
    "orchestration.compiled_code": _Move("orchestration.finishing.compiled_code"),
    "orchestration.context": _Move(Silent="SilentObserver"),
    "orchestration.doctor": _Move("commands.doctor"),
    "orchestration.dossiers": _Move("commands.report_data"),
    "orchestration.drafting": _Move("orchestration.spec_drafting"),
    "orchestration.entries": _Move("orchestration.entry_points"),
    "orchestration.examine": _Move("commands.check_and_profile"),
    "orchestration.finish": _Move("orchestration.finishing.finisher", Emitted="EmittedModule"),
    "orchestration.inductor": _Move("commands.inductor"),
    "orchestration.learning": _Move("commands.learning.reflect_and_learn", Learning="LearningServices"),
    "orchestration.learning_choice": _Move("commands.learning.experiment_choice", Agenda="OpenHypotheses"),
    "orchestration.learning_experiment": _Move("commands.learning.experiment"),
    "orchestration.memory": _Move("orchestration.experience"),
    "orchestration.model_link": _Move("orchestration.model_connection", ModelLink="ModelConnection"),
    "orchestration.optimize": _Move(Surroundings="Services"),
    "orchestration.outputs": _Move("orchestration.finishing.result"),
    "orchestration.reporting": _Move("commands.report"),
    "orchestration.run": _Move(Completed="CompletedRun", Surroundings="Services"),
    "orchestration.search": _Move("orchestration.beam_search", Search="BeamSearch"),
    "orchestration.workbench": _Move("mcp.session", Workbench="McpSession"),
    "records.bench": _Move("records.results.bench"),
    "records.generated": _Move("records.results.capture"),
    "records.journal": _Move("records.run.journal"),
    "records.learning": _Move("records.results.learning", Change="ClaimChange"),
    "records.model": _Move("records.run.model_calls"),
    "records.packages": _Move(Place="PackageLocation"),
    "records.probe": _Move(
        "records.jobs.probe", History="CallHistory", Conduct="CallBehaviour", Errors="RelativeErrors"
    ),
    "records.protocol": _Move("records.jobs.protocol", Card="InstalledGpu", Order="JobOrder", Receipt="JobReceipt"),
    "records.recording": _Move(
        "records.jobs.recording",
        Watch="RecordingPlan",
        SeenTensor="RecordedTensor",
        SeenValue="RecordedValue",
        SeenCall="RecordedCall",
        Entry="LogEntry",
    ),
    "records.reports": _Move("records.results.report"),
    "records.results": _Move(Examined="DoctorCheck"),
    "records.run": _Move("records.run.state"),
    "records.strategy": _Move("records.run.strategy"),
    "records.syntax": _Move("source.parsing"),
    "records.workbench": _Move("records.results.mcp"),
    "records.workload": _Move(Borrowed="GatheredDefinition"),
    "report.dossier": _Move("report.report_data", Passage="TitledText", Dossier="ReportData"),
    "report.html.tree": _Move(Branch="TreeRow"),
    "report.pieces": _Move("report.rendering"),
    "report.visible": _Move("report.escaping"),
    "tools.builtin": _Move("tools.builtin_strategies", Move="BuiltinStrategy"),
    "tools.editing": _Move("source.editing", Statement="source.statements:Statement"),
    "tools.gathering": _Move("source.gathering"),
    "tools.gathering.project": _Move("source.gathering.project", File="ProjectFile"),
    "tools.gathering.working_copy": _Move("source.gathering.working_copy"),
    "tools.knobs.edits": _Move(Editor="SourceEditor"),
    "tools.knobs.footprint": _Move(Access="BlockAccess"),
    "tools.knobs.knob": _Move(Use="KnobUse"),
    "tools.knobs.module": _Move(Module="KernelModule"),
    "tools.knobs.settings": _Move(Origin="tools.knobs.tracing:ValueOrigin"),
    "tools.rewrites.draft": _Move(Draft="RewriteDraft"),
    "tools.tuner": _Move(Variant="TunedSource"),
    "tools.tuner.results": _Move(Variant="TunedSource"),
    "tools.tuner.search": _Move(Search="ConfigSearch"),
    "tools.tuner.space": _Move(Outlook="ConfigEstimates", Space="ConfigSpace"),
    "worker.analysis.banks": _Move(Banks="BankConflictCounter"),
    "worker.analysis.layouts": _Move(Layout="ThreadLayout"),
    "worker.analysis.tiles": _Move(Request="WarpRequest"),
    "worker.analysis.traffic": _Move(Stream="AccessStream"),
    "worker.analysis.values": _Move(Sample="SampledValue", Evaluator="IndexEvaluator"),
    "worker.analysis.walk": _Move(Plan="SamplingPlan"),
    "worker.api": _Move("worker.jobs.triton_api"),
    "worker.buffers": _Move("worker.tracing.buffers"),
    "worker.capture": _Move("worker.jobs.capture"),
    "worker.compare": _Move("worker.jobs.compare"),
    "worker.conduct": _Move("worker.tracing.behaviour", Surroundings="ProcessState"),
    "worker.describe": _Move("worker.tracing.launch_records"),
    "worker.effects": _Move("worker.tracing.effects"),
    "worker.inputs": _Move("worker.inputs.builder"),
    "worker.ir": _Move("worker.interpreter", Kernel="IrKernel"),
    "worker.ir.atomics": _Move("worker.interpreter.ops.atomics"),
    "worker.ir.compiler": _Move("worker.interpreter.compiler"),
    "worker.ir.control": _Move("worker.interpreter.ops.control"),
    "worker.ir.corners": _Move("worker.interpreter.address_check", Tracer="AddressTracer"),
    "worker.ir.dataflow": _Move("worker.interpreter.dataflow"),
    "worker.ir.descriptors": _Move("worker.interpreter.ops.descriptors"),
    "worker.ir.dot": _Move("worker.interpreter.ops.dot"),
    "worker.ir.effects": _Move("worker.interpreter.ops.memory_access"),
    "worker.ir.elementwise": _Move("worker.interpreter.ops.elementwise"),
    "worker.ir.errors": _Move("worker.interpreter.errors"),
    "worker.ir.folds": _Move("worker.interpreter.ops.reductions"),
    "worker.ir.formats": _Move("worker.interpreter.number_formats"),
    "worker.ir.hazards": _Move("worker.interpreter.hazards"),
    "worker.ir.inline_asm": _Move("worker.interpreter.ops.inline_asm"),
    "worker.ir.kernel": _Move("worker.interpreter.kernel", Kernel="IrKernel"),
    "worker.ir.launch": _Move("worker.interpreter.launch", Launch="LaunchState"),
    "worker.ir.libdevice": _Move("worker.interpreter.ops.libdevice"),
    "worker.ir.memory": _Move("worker.interpreter.memory"),
    "worker.ir.nodes": _Move("worker.interpreter.parsing.nodes", Function="IrFunction", Module="IrModule"),
    "worker.ir.parser": _Move("worker.interpreter.parsing.parser"),
    "worker.ir.pointers": _Move("worker.interpreter.pointers", Origin="PointerOrigin", Origins="PointerOrigins"),
    "worker.ir.precision": _Move("worker.interpreter.precision"),
    "worker.ir.races": _Move("worker.interpreter.races", Shadow="ShadowMemory"),
    "worker.ir.schedule": _Move("worker.interpreter.schedule"),
    "worker.ir.shapes": _Move("worker.interpreter.ops.shapes"),
    "worker.ir.syntax": _Move("worker.interpreter.parsing.syntax"),
    "worker.jobs": _Move("worker.jobs.routing"),
    "worker.launches": _Move("worker.tracing.launches"),
    "worker.observe": _Move("worker.jobs.observe"),
    "worker.operators": _Move("worker.tracing.operators"),
    "worker.recipes": _Move("workload.recorded.inputs_writer"),
    "worker.recorder.logbook": _Move("worker.recorder.call_log", Logbook="CallLog"),
    "worker.signatures": _Move("worker.inputs.arguments", describe_target="worker.inputs.targets:describe_target"),
    "worker.spec": _Move("worker.jobs.spec"),
    "worker.tensor_files": _Move("worker.jobs.tensor_files"),
    "worker.timing": _Move("worker.jobs.timing"),
    "worker.trace": _Move("worker.tracing.trace"),
    "worker.versions": _Move("worker.triton_versions"),
    "worker.virtual.facade": _Move("worker.virtual.torch_cuda"),
    "worker.virtual.sketch": _Move(
        "worker.virtual.meta_tensors", Sketch="MetaTensorMode", SampleKeeper="worker.virtual.placeholders:Placeholders"
    ),
    "workload.discovery": _Move(Found="DiscoveredWorkload"),
    "workload.files": _Move("source.files"),
    "workload.inductor.dataflow": _Move(Access="PointerAccess", Dataflow="KernelBody"),
    "workload.inductor.kernel": _Move(Kernel="InductorKernel"),
    "workload.inductor.wrapper": _Move(Buffer="InductorBuffer", Launch="InductorLaunch"),
    "workload.modules": _Move("workload.installed_modules"),
    "workload.neighbours": _Move("workload.local_files"),
    "workload.outline": _Move("source.outline"),
    "workload.recorded.builder": _Move("workload.recorded.inputs_writer", Builder="InputsWriter"),
    "workload.recorded.layout": _Move(Layout="StrideLayout"),
    "workload.recorded.session": _Move("workload.recorded.recording"),
}


def find_old_path(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """An old path gives the new module itself, so that patching it works too."""
    if name.removeprefix("teco.") not in MOVES:
        return None
    spec, own = PathFinder.find_spec(name, path), name.replace(".", "/")
    if spec is None or not (spec.origin or "").endswith((f"{own}.py", f"{own}/__init__.py")):
        spec = ModuleSpec(name, None)
    spec.loader = _OldPathLoader(name, spec.origin or "")
    return spec


class _OldPathLoader(SourceFileLoader):
    """Loads the module at an old path, or else its successor, and makes it answer to the old names."""

    def exec_module(self, module: ModuleType) -> None:
        move = MOVES[self.name.removeprefix("teco.")]
        successor = f"teco.{move.module}" if move.module else self.name
        if self.path:
            super().exec_module(module)
        else:
            module = sys.modules[self.name] = importlib.import_module(successor)
        earlier = vars(module).get("__getattr__")

        def old_name(name: str) -> object:
            home, _, new_name = move.names.get(name, name).rpartition(":")
            # A module that became a package leaves its submodules, and its special names, to the import system.
            is_own = name.startswith("__") or PathFinder.find_spec(name, vars(module).get("__path__", []))
            if name in move.names or (successor != module.__name__ and not is_own):
                return getattr(importlib.import_module(f"teco.{home}" if home else successor), new_name)
            if earlier:
                return earlier(name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = old_name
