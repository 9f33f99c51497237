"""Compile the kernels for the GPU named on the command line, such as 90. It needs no GPU."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from diffusionlm_kernels.gpu import triton_attention, triton_kernels

ELEMENTS = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}
KINDS = {"scale": "fp32", "queries": "i32", "keys": "i32", "range_rows": "i32"}
KINDS |= dict.fromkeys(["Ranges", "Counts", "Others"], "*i32") | dict.fromkeys(["LogTotals", "Means", "Parts"], "*fp32")
CASES = [(name, 1024, 128, torch.bfloat16) for name in ("forward", "query_gradients", "key_gradients", "join_splits")]
CASES += [
    ("forward", 1024, 64, torch.bfloat16),
    ("forward", 1, 40, torch.float16),
    ("key_gradients", 99, 32, torch.float32),
]

for name, queries, size, dtype in CASES:
    function = getattr(triton_kernels, name)
    q, k = torch.empty(1, queries, 8, size, dtype=dtype), torch.empty(1, 2, 1, size)
    settings = triton_attention.settings(q, k, 2, backward=name.endswith("gradients")) | {"SPLITS": 8}
    constants = {arg: settings[arg] for arg in function.arg_names if arg in settings}
    signature = {
        arg: "constexpr" if arg in constants else KINDS.get(arg, ELEMENTS[dtype]) for arg in function.arg_names
    }
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
    compiled = triton.compile(
        triton.compiler.ASTSource(function, signature, constants, aligned),
        target=GPUTarget("cuda", int(sys.argv[1]), 32),
        options={option: settings[option] for option in ("num_warps", "num_stages")},
    )
    print(name, len(compiled.asm["cubin"]), compiled.metadata.shared)
