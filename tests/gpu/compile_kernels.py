"""Compile the kernels without a card, and print a JSON line for each: compile_kernels.py 80"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from longaxis._backends.cuda import products, scatter, tiles

POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}
CAPABILITY = int(sys.argv[1])


def compile_kernel(kernel, grid, arguments, tile_sizes):
    """Replace `launch_kernel`, and specialize the arguments as Triton would."""
    options = {name: value for name, value in tile_sizes.items() if name.startswith("num_")}
    constants = {name: value for name, value in tile_sizes.items() if name not in options}
    signature, attributes = dict.fromkeys(kernel.arg_names, "constexpr"), {}
    for parameter, value in zip(kernel.params, arguments, strict=False):
        is_tensor, is_specialized = torch.is_tensor(value), not parameter.do_not_specialize
        if value is None or (not is_tensor and is_specialized and value == 1):
            constants[parameter.name] = value
            continue
        signature[parameter.name] = POINTER_TYPES[value.dtype] if is_tensor else "i32"
        if is_tensor or (is_specialized and value % 16 == 0):
            attributes[parameter.num,] = [["tt.divisibility", 16]]
    source = ASTSource(kernel, signature, constants, attributes)
    binary = triton.compile(source, target=GPUTarget("cuda", CAPABILITY, 32), options=options)
    report = {
        "kernel": kernel.__name__,
        "shared_bytes": binary.metadata.shared,
        "uses_tensor_cores": bool(re.search(r"\b(wg)?mma\.", binary.asm["ptx"])),
        "adds_with_rounding": "math.fma" in binary.asm["ttgir"],
    }
    print(json.dumps(report), flush=True)


def main():
    table = tiles.HOPPER_TILES if CAPABILITY == 90 else tiles.PORTABLE_TILES
    for module in (products, scatter):
        module.launch_kernel, module.select_tiles = compile_kernel, lambda name, _: table[name]
    for column_count, dtype, roots, seed in [
        (32, torch.bfloat16, torch.ones(256), None),
        (128, torch.float32, None, None),
        (256, torch.float32, None, 0),
        (256, torch.float16, torch.ones(256), None),
    ]:
        chunks, ones = (
            [(torch.ones(256, column_count, dtype=dtype), roots)],
            torch.ones(column_count),
        )
        if column_count <= tiles.PANEL_WIDTH:
            scatter.accumulate_fused(chunks, ones, ones)
        else:
            scatter.accumulate_packed(chunks, ones, ones, seed)
    x = torch.ones(256, 256)
    products.multiply(x, x[0], x[:, :128], x[0, :128], torch.empty(256, 128))
    products.multiply_transposed(x, x[0], x[:, :16])


if __name__ == "__main__":
    main()
