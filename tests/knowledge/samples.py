"""Made-up runs for the store's tests and its scale benchmark. No time in them was measured."""

from teco.knowledge.schema import Attempt, CaseResult, KernelCharacteristics, RunRecord, Shape, StoredTrial, Winner
from teco.records.calls import Argument, Call, TensorMeta
from teco.records.run.strategy import Strategy
from teco.records.timing import Duration

A100, A100_40, H100 = "a100-sxm4-80gb", "a100-sxm4-40gb", "h100-sxm5-80gb"
TILES = f"patterns/tile_sizes--{A100}.md"


def kernel(operation, access="row_wise", dtype="float16"):
    tags = (operation, access, dtype, "memory_bound")
    return KernelCharacteristics({operation: 1.0}, {"memory_bound": 1.0}, {access: 1.0}, {dtype: 1.0}, tags)


SOFTMAX, MATMUL = kernel("softmax"), kernel("matmul", "tiled")


def call(rows=64, cols=1024):
    return Call((Argument("x", "tensor", TensorMeta((rows, cols), (cols, 1), "float16")),))


def attempt(family="tile_sizes", speedup=1.5, *, outcome=None, trials=(), timing="estimated", **strategy):
    """`trials` are pairs of a config and its milliseconds, or None where it failed."""
    return Attempt(
        Strategy(f"try {family}", family, "an idea", 0.5, **strategy),
        outcome or ("failed" if speedup is None else "won" if speedup > 1.03 else "no_gain"),
        () if speedup is None else (speedup,),
        trials=tuple(StoredTrial(config, (Duration(ms, timing),) if ms else ()) for config, ms in trials),
    )


def winner(source="def softmax(x): ...\n", **config):
    return Winner(attempt().strategy, source, config, (0,))


def run(run_id="run-1", *attempts, timing="estimated", rows=64, cols=1024, **changes):
    attempts = attempts or (attempt(),)
    best = max([1.0, *(each.speedup for each in attempts if each.outcome == "won")])
    case = CaseResult("a case", Shape.of(call(rows, cols)), Duration(2.0, timing), Duration(2.0 / best, timing))
    fields = {
        "file": "softmax.py",
        "target": "softmax",
        "fingerprint": "softmax-kernel",
        "gpu": A100,
        "triton_version": "3.6.0",
        "characteristics": SOFTMAX,
        "cases": (case,),
        "attempts": attempts,
    }
    return RunRecord(run_id=run_id, timing=timing, **fields | changes)


def recall(store, characteristics=SOFTMAX, fingerprint="softmax-kernel", *, gpu=A100, calls=None, **options):
    triton = options.pop("triton", "3.6.0")
    return store.recall(gpu, triton, characteristics, fingerprint, calls or [call()], **options)


def header(path):
    """A file's front matter as another program reads it."""
    import frontmatter

    return frontmatter.loads(path.read_text(encoding="utf-8-sig", errors="replace")).metadata


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
