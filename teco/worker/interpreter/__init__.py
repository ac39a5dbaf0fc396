"""The IR interpreter: runs Triton's own IR (TTIR) with numpy, so that values have the compiler's semantics.

Integers wrap and divide as the IR says. Every fp16, bf16 and fp8 result is rounded to its format, casts to fp8
saturate, and tf32 dots drop the low bits of their inputs. These rules come from NVIDIA's and Triton's
definitions and are tested against torch on a CPU; no value has been compared with a GPU's, only verdicts.

Programs that take the same path run side by side along an extra axis. Programs that look at each other's
atomics run one at a time, in the order of their ids.

Results can differ from a GPU's in the last bits, because:
- a multiply and an add are never fused, and sums, scans, dots and atomics take an order of their own;
- approximate instructions (exp2, division, fast_*) are computed accurately;
- fp8 dots accumulate in full float32, which Hopper's tensor cores do not.

Not detected: data races between the threads of one program (a missing tl.debug_barrier), taking the wrong lock,
data races among writes that happen to change nothing, and out-of-bounds accesses that stay inside the tensor's storage.

Refused with UnsupportedKernel: tl.dot_scaled, AMD's fp8 formats, libdevice's Bessel functions but i0 and its
directed float64 rounding, inline assembly of more than one instruction or that touches memory or other
threads, loops and memory accesses in combine functions, misaligned pointers, and waiting for a later program.
"""

from teco.records.jobs.probe import MaskedFill
from teco.worker.interpreter.errors import InvalidLaunch, KernelAssertion, TooSlow, UnsupportedKernel
from teco.worker.interpreter.inspection.state import LaunchInspection
from teco.worker.interpreter.kernel import IrKernel, check_addresses, load_kernel, run_kernel
from teco.worker.interpreter.memory import Buffer, Pointer

__all__ = [
    "Buffer",
    "InvalidLaunch",
    "IrKernel",
    "KernelAssertion",
    "LaunchInspection",
    "MaskedFill",
    "Pointer",
    "TooSlow",
    "UnsupportedKernel",
    "check_addresses",
    "load_kernel",
    "run_kernel",
]
