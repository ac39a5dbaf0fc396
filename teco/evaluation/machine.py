import dataclasses
from pathlib import Path

from teco.evaluation.describing import refusal
from teco.evaluation.harness import Harness, replies_of
from teco.evaluation.recorded_specs import RecordedSpecs, torch_instead
from teco.evaluation.runner.confinement import ConfinementPolicy
from teco.evaluation.runner.gpus import GpuScheduler, cards_named
from teco.evaluation.runner.pool import JobOutcome, WorkerPool
from teco.hardware.gpus import DEFAULT_GPU, Gpu, find_gpu, installed_gpu
from teco.records.errors import TecoError, UncheckableError
from teco.records.jobs.probe import Inputs, Probe
from teco.records.jobs.protocol import CaptureJob, DeviceChoice, Discovery, Environment, EnvironmentJob, SpecJob
from teco.records.text import one_line
from teco.records.verdict import Fault
from teco.records.workload import WorkloadOrigin
from teco.workload.discovery import KernelFile, capture_job, discover
from teco.workload.recorded.recording import Recording, read_recording


class Machine:
    """A pool of workers, with the GPU that was chosen for it."""

    def __init__(self, pool: WorkerPool, gpu_name: str | None) -> None:
        pool.end_waiting()  # the files that they imported may have been edited since
        self.environment = read_environment(pool)
        self.gpu, self.device = choose_device(gpu_name, self.environment)
        self._pool, self._gpus = pool, GpuScheduler(cards_named(gpu_name, self.environment))

    def harness(self, file: KernelFile) -> Harness:
        """For a file with a spec."""
        policy = ConfinementPolicy(file.spec.source if file.spec else "", self.environment.unconfined)

        def read(job: SpecJob, failure: str) -> Discovery:
            outcome = self._run(dataclasses.replace(job, confinement=policy.for_spec()))
            if outcome.fault or not outcome.replies:
                raise refusal(f"{file.path.name} {failure}", outcome.fault or Fault("crash", "it exited"))
            return replies_of(outcome, Discovery)[0]

        found = discover(file, read, self.device)
        harness = Harness(
            self._pool, file.library, found, self.device, self.environment.gpu_id, self._gpus, policy=policy
        )
        if file.outline.may_be_torch():
            probes = [Probe(Inputs(case), dry=True) for case in found.discovery.cases]
            seen = harness.observe(None, probes) if file.outline.foreign_names() else []
            # Imported code that fails here is more likely a kernel, which a real GPU may run.
            harness.in_torch = not any(each.conduct.launches for each in seen) and not (
                seen and all(e.fault for e in seen)
            )
        return harness

    def recorded_specs(
        self, file: KernelFile, recording: Recording | None = None, origin: WorkloadOrigin | None = None
    ) -> RecordedSpecs:
        """Without a `recording`, the file's own calls are recorded."""
        job = capture_job(file, self.device, self._pool.new_folder())
        if recording is None:
            fault = self._run(job).fault
            recording = read_recording(Path(job.folder))
            if fault and not recording.calls:
                raise refusal(f"{file.path.name} cannot be run", fault)
            if not fault and (as_torch := torch_instead(file, recording)):
                return self.recorded_specs(as_torch, None, origin)
            recording.failures.update([f"the file's own calls stopped early: {fault.message}"] if fault else [])
        origin = origin or ("tritonbench" if job.performance_script else "own_calls")
        return RecordedSpecs(file, recording, origin, self.harness, self._pool.new_folder)

    def _run(self, job: SpecJob | CaptureJob) -> JobOutcome:
        if job.device.real:
            return self._gpus.use(self._pool, lambda _, pool: pool.run(job, patience=3))
        return self._pool.run(job, patience=3)


def open_harness(file: KernelFile, gpu_name: str | None, pool: WorkerPool) -> tuple[Harness, Gpu, Environment]:
    machine = Machine(pool, gpu_name)
    harness = machine.harness(file) if file.spec else machine.recorded_specs(file).with_calls().harness
    return harness, machine.gpu, machine.environment


def read_environment(pool: WorkerPool) -> Environment:
    outcome = pool.run(EnvironmentJob())
    if outcome.fault:
        raise TecoError(f"the worker cannot read the GPU's properties: {outcome.fault.message}")
    return replies_of(outcome, Environment)[0]


def choose_device(name: str | None, environment: Environment) -> tuple[Gpu, DeviceChoice]:
    if (matching := cards_named(name, environment)) and (properties := matching[0].properties):
        installed = installed_gpu(properties)
        return installed, DeviceChoice(installed.name, real=True, properties=properties)
    if not name and (unusable := unusable_gpu(environment)):  # the user expects times from that GPU
        raise UncheckableError(". ".join(unusable))
    gpu = find_gpu(name) if name else DEFAULT_GPU
    return gpu, DeviceChoice(gpu.name)


def unusable_gpu(environment: Environment) -> tuple[str, str] | None:
    """Why the GPU that is there cannot be used, and what to do."""
    estimate = f"To estimate times for an NVIDIA GPU instead, name one, as in --gpu {DEFAULT_GPU.name}."
    if environment.rocm:
        return f"this torch drives an AMD GPU (ROCm {environment.rocm}), and TECO supports only NVIDIA's", estimate
    if environment.driver_error:
        cause = one_line(environment.driver_error.partition(". ")[0], 300)  # the rest is torch's own advice
        is_old = "too old" in cause
        fix = "Update the driver, or install a torch built for an older CUDA." if is_old else "See `nvidia-smi`."
        return f"torch {environment.torch} cannot start CUDA: {cause}", f"{fix} {estimate}"
    return None
