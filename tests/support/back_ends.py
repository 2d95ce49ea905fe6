"""Compares a kernel with plain torch on hard batches. As a script it checks Triton without a GPU."""

import re
import sys
from dataclasses import replace
from random import Random
from unittest.mock import patch

import torch

import lightning_sched as ls
from lightning_sched.optim.step import kernel, update

from support.optimizers import ELEMENTWISE

WITH_FORMULAS = [*ELEMENTWISE, ls.AdamWConfig(), ls.LambConfig(weight_decay=0.1)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
SIZES = [0, 1, 7, 8, 9, 15, 16, 17, 31, 33, 63, 65, kernel.CHUNK - 1, kernel.CHUNK, 2 * kernel.CHUNK + 1]
CLIPPINGS = [None, None, {"norm": 2.0}, {"value": 0.5}]


def train(seed, compiled, device="cpu"):
    """Return the weights, and the state with each compensation added to its weight."""
    random, generator = Random(seed), torch.Generator().manual_seed(seed)
    config, dtype = WITH_FORMULAS[seed % len(WITH_FORMULAS)], DTYPES[(seed // len(WITH_FORMULAS) + seed) % len(DTYPES)]
    field = "gradient_clipping" if isinstance(config, ls.SgdConfig) else "grad_clipping"
    config = replace(config, compiled=compiled, compensated=random.random() < 0.8, **{field: random.choice(CLIPPINGS)})

    def draw(size, offset):  # between guards, which a stray write would change
        whole = (torch.rand(size + offset + 4, generator=generator) + 0.2) * torch.randn(1, generator=generator).sign()
        return whole.to(device, dtype)

    shapes = [(random.choice(SIZES), random.choice([0, 0, 1, 3])) for _ in range(4)]
    wholes = [draw(*shape) for shape in shapes]
    params = [torch.nn.Parameter(whole[offset : offset + size]) for whole, (size, offset) in zip(wholes, shapes)]
    optimizer = config.init([{"params": params, "maximize": random.random() < 0.2}], lr=0.01)
    bad = random.choice([None, None, torch.nan, torch.inf])
    for step in range(3):
        for param, (size, offset) in zip(params, shapes):
            param.grad = draw(size, offset)[offset : offset + size]
        if bad and step == 2:
            params[0].grad[-1:] = bad
        optimizer.step()
    # Which moments a value that is not finite spoils, and whether as NaN, depends on the order of the operations.
    states = [optimizer.state[param] for param in params[1:]]
    exact = [param.detach().double() + own.pop("compensation", 0) for param, own in zip(params[1:], states)]
    return [each.where(each.isfinite(), torch.nan) for each in wholes], exact, states


def assert_like_plain_torch(seed, device="cpu"):
    with patch.object(update, "run_kernel", wraps=update.run_kernel) as run, patch.object(update, "_is_trusted"):
        ours = train(seed, True, device)
    expected = train(seed, False, device)
    has_fused = WITH_FORMULAS[seed % len(WITH_FORMULAS)]._tag in ("sgd", "adagrad", "adam", "adamw")
    assert run.called or has_fused
    limit = {torch.float64: 1e-9, torch.float32: 2e-5}.get(ours[0][0].dtype, 0.01)
    torch.testing.assert_close(
        ours, expected, rtol=limit, atol=limit, equal_nan=True, msg=lambda text: f"{seed}: {text}"
    )


def interpret():
    from lightning_sched.optim.step import triton_kernel

    with patch.object(update, "back_end", return_value=triton_kernel):
        for seed in range(4 * len(WITH_FORMULAS)):
            assert_like_plain_torch(seed)


def compile_for_gpus():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from lightning_sched.optim.step import triton_kernel

    def compile_pass(described, is_aligned):
        numbers = "*fp64" if described.dtypes[0] == torch.float64 else "*fp32"
        arguments = {"table": "*i64", "numbers": numbers, "norms": numbers, "sums": numbers, "tensors": "i32"}
        source = ASTSource(triton_kernel.kernel_for(described, is_aligned), arguments)
        for target in GPUTarget("cuda", 80, 32), GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64):
            code = triton.compile(source, target=target, options={"num_warps": triton_kernel.WARPS}).asm
            loads = re.findall(r"(?:ld\.global|(?:global|flat|buffer)_load)\S*", code.get("ptx") or code["amdgcn"])
            assert any(re.search("v[24]|dwordx[24]", each) for each in loads), (target, described.lines, set(loads))
            print("compiled for", target.arch)
        return lambda *_: None

    cases = [(config, torch.bfloat16) for config in {type(each): each for each in WITH_FORMULAS}.values()]
    cases += [(ls.RmsPropConfig(grad_clipping={"norm": 1}), dtype) for dtype in DTYPES if dtype != torch.bfloat16]
    with (
        patch.object(update, "back_end", return_value=triton_kernel),
        patch.object(update, "_is_trusted"),
        patch.object(triton_kernel, "compile_pass", compile_pass),
    ):
        for config, dtype in cases:
            weight = torch.nn.Parameter(torch.ones(8, dtype=dtype))
            weight.grad = torch.ones_like(weight)
            config.with_compiled(True).init([weight], lr=0.1).step()


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_gpus}[sys.argv[1]]()
