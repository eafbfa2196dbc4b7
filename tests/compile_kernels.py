"""Compiles every kernel for one target with no GPU, and prints what it got as JSON.

It imports the pack as ComfyUI does, under a name made from a path. It runs in a
process of its own, because the other tests switch Triton to its interpreter.
"""

import importlib
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

CAPABILITY = int(sys.argv[1])
NAME = r"C:\Users\李 明\ComfyUI_v0_x_33\custom_nodes/h3lean-main (1)"
compiled = {}
run = JITFunction.run


def compile_only(self, *args, grid, warmup, **kwargs):
    kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
    compiled[kernel.hash] = {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "wgmma": "wgmma" in kernel.asm["ptx"],
    }


def launch_all(tokens, heads):
    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16)

    x = zeros(tokens, 5376)
    rows = operands.TokenRows.from_runs([(0, tokens, 0)], x)
    norm, gate = operands.Norm(x[:1], x[:1], 1e-5, rows), operands.Gate(x[:1], rows)
    load("kernels.portable.modulate").modulate(x, norm, x.dtype)
    load("kernels.portable.residual").add_gated_(x, x, gate)
    load("kernels.portable.swiglu").swiglu(zeros(tokens, 28672), True)
    rotary = operands.Rotary(zeros(2, 128), 1e-5, zeros(tokens, 48, 2, 2))
    for out in (None, zeros(tokens, 384 * heads)):
        load("kernels.portable.heads").finish_heads(zeros(tokens, 384 * heads), rotary, out, False)
    weight = operands.Quantized.empty(256 * heads, 768 * heads, 1, "cpu")
    load("kernels.portable.merge").merge_(weight, zeros(32 * heads, 768 * heads), zeros(256 * heads, 32 * heads))
    padding = load("kernels.portable.padding")
    for affine in (None, padding.GroupNorm(zeros(128), zeros(128), 1e-6)):
        padding.norm_and_pad(zeros(1, 128, 2, heads, heads + 1), affine, heads % 4 // 2, heads % 4)
    geometry, cubes = load("geometry"), load("kernels.portable.cubes")
    text = tokens - 16 * 9 * (heads // 8 + 3)
    layout = geometry.Layout(((0, text, "text"), (text, tokens, "video")), (heads // 8 + 3, 16, 9))
    tiling, parts = load("backends.vsa").make_cubes(layout, 0.2, "cpu"), zeros(tokens, 4, heads, 128).unbind(1)
    tiles, means = cubes.gather(parts[0], tiling, zeros=True)
    cubes.scatter(tiles, tiling, parts[3], cubes.attend_coarsely(means, means, means, None))
    if CAPABILITY != 90:
        return

    def int8(*shape):
        return operands.Quantized.empty(*shape, 1, "cpu")

    def weights(outputs, inputs):
        lora = int8(256, inputs), zeros(outputs, 4 * heads)
        return matmul.Weight(int8(outputs, inputs)), matmul.Weight(int8(outputs, inputs), None, *lora)

    quantize, matmul, flash = (
        load("kernels.portable.quantize"),
        load("kernels.hopper.matmul"),
        load("kernels.hopper.flash"),
    )
    matmul.sm_count = flash.sm_count = lambda device: 132
    rounded, qkv = quantize.quantize_rows(x, norm), zeros(tokens, 3, heads, 128)
    for w in weights(3 * heads * 128, 5376):
        matmul.project_heads_(qkv.flatten(1), rounded, [w], rotary)
    matmul.project_heads_(qkv.flatten(1), rounded, weights(heads * 128, 5376)[:1] * 3, rotary)
    pattern = load("backends.sparse").make_pattern(load("settings").Sparse(), tokens, [(0, tokens // 5)], "cpu")
    flash.exact_flash(*qkv.unbind(1))
    flash.int8_flash(*qkv.unbind(1))
    flash.int8_flash(*qkv.unbind(1), pattern)
    flash.vsa_flash(tiling, *parts)
    matmul.project_heads_(zeros(tokens, 512 * heads), rounded, weights(512 * heads, 5376)[:1], rotary, parts=4)
    attended = operands.Quantized.empty(tokens, 7168, 28, "cpu")
    quantize.quantize_runs_(attended.columns(slice(heads * 128, 2 * heads * 128)), zeros(tokens, heads * 128))
    for out, expand, contract in zip(weights(5376, 7168), weights(28672, 5376), weights(5376, 14336), strict=True):
        matmul.project_residual_(x, attended, out, gate)
        matmul.project_swiglu_(hidden := zeros(tokens, 14336), rounded, expand, True)
        matmul.project_residual_(x, quantize.quantize_rows(hidden), contract, gate)

    x, bias = x[:, :2048].half(), zeros(16384).half()
    rotary, gate = (
        operands.Rotary(zeros(2, 64).float(), 1e-5, zeros(tokens, 24, 2, 2).half()),
        operands.Gate(x[:1], rows),
    )
    qkv = zeros(tokens, 6144).half()
    load("kernels.portable.bounded").bounded_attention(*operands.split_heads(qkv[None], 64, interleaved=True))
    for operand in (int8, lambda *shape: zeros(*shape).half()):
        heads, expand, contract = (
            matmul.Weight(operand(*shape), bias) for shape in ((6144, 2048), (16384, 2048), (2048, 8192))
        )
        matmul.project_heads_(qkv, operand(tokens, 2048), [heads], rotary, interleaved=True)
        matmul.project_swiglu_(zeros(tokens, 8192).half(), operand(tokens, 2048), expand, True)
        matmul.project_residual_(x, operand(tokens, 8192), contract, gate)


def load(module):
    return importlib.import_module(f"{NAME}.h3lean.{module}")


JITFunction.run = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", CAPABILITY, 32),
    )
)
spec = importlib.util.spec_from_file_location(NAME, Path(__file__).parents[1] / "__init__.py")
sys.modules[NAME] = importlib.util.module_from_spec(spec)
operands = load("kernels.operands")

launch_all(1024, 2)
first = len(compiled)
launch_all(2177, 8)
launch_all(1409, 16)
print(json.dumps({"kernels": list(compiled.values()), "recompiled": len(compiled) - first}))
