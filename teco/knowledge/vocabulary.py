"""The tags that describe kernels, and the name patterns that identify each kind of operation."""

import re

# Matched against names whose words are joined by underscores: "layer_norm_fwd".
_NAMES = {
    "attention": r"attention|attn|(?<![a-z])(?:flash|mha|gqa|sdpa|retention|gla)(?![a-z])",
    "softmax": r"softmax|logsumexp",
    "matmul": r"matmul|gemm|gemv|matvec|vecmat|matrix_?(?:mul|vec)|(?<![a-z])(?:b?mm|mv|addmm|lora)(?![a-z])",
    "norm": r"(?<!ab)norm(?!al(?!iz))|(?<![a-z])rms",
    "cross_entropy": r"entropy|kl_?div|(?<![a-z])(?:loss|nll)",
    "reduction": r"reduc|(?<![a-z])(?:sum|mean|var|argmax|argmin|max|min)(?![a-z])",
    "scan": r"cumsum|cumprod|recurren|(?<![a-z])(?:scan|rnn|ssm)",
    "convolution": r"(?<![a-z])conv(?!er)|pool",
    "activation": r"relu|gelu|silu|swish|glu(?![a-z])|sigmoid|tanh|softplus|activation",
    "rotary": r"rotary|(?<![a-z])rope",
    "embedding": r"embedding(?<!rotary_embedding)(?<!rope_embedding)|index_select|gather|scatter",
    "quantization": r"quant",
    "transpose": r"transpos|permute",
    "copy": r"copy|memcpy",
    "dropout": r"dropout",
    "sort": r"sort|top_?k",
    "elementwise": r"elementwise|pointwise",
}
OPERATION_WORDS = {kind: re.compile(pattern) for kind, pattern in _NAMES.items()}

# What a kernel is used for. These are tags only: a paged copy and a paged attention are not alike.
_USES = {
    "paged": r"(?<![a-z])page[ds]?(?![a-z])|block_?table|slot_mapping|req_to_token",
    "decode": r"decod(?!er)",
    "prefill": r"prefill|context_att",
    "moe": r"(?<![a-z])moe(?![a-z])|expert",
    "kv_cache": r"(?<![a-z])(?:kv?|v|key|value)_?cache",
    "gqa": r"(?<![a-z])[gm]qa(?![a-z])|kv_group|queries_per_kv|kv_heads",
    "varlen": r"varlen|ragged|cu_seqlens",
    "sliding_window": r"window",
    "lora": r"(?<![a-z])lora(?![a-z])|[bs]gmv",
    "loss": r"(?<![a-z])(?:loss|nll)|entropy|kl_?div",
    "sampling": r"sampl(?:ing|er)|temperature|gumbel",
}
USE_WORDS = {use: re.compile(pattern) for use, pattern in _USES.items()}

# The built-in tags. The names of findings are tags too, and people may add their own.
TAGS = frozenset(OPERATION_WORDS) | frozenset(USE_WORDS) | {
    # access
    "contiguous", "strided", "gather", "tiled", "row_wise", "atomics",
    # code
    "dot", "upcast_dot", "multiply_sum", "loop", "masked", "block_pointers", "autotuned", "causal",
    # trace
    "backward", "multi_launch", "torch_ops", "spills", "few_programs", "many_programs",
    "memory_bound", "compute_bound",
    "float16", "bfloat16", "float32", "float64", "int8", "int32", "int64",
}  # fmt: skip
