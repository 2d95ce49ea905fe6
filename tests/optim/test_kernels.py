"""Our kernels give what plain torch does, and touch no memory that they should not."""

import importlib.util
import math
import os
import random
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lightning_sched as ls
from lightning_sched.optim.step import kernel, update

from support import back_ends
from support.commands import run
from support.harness import needs
from support.loops import save
from support.optimizers import ELEMENTWISE, name

needs_numba = pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="no Numba")
CPU, GPU = pytest.param("cpu", marks=needs_numba), pytest.param("cuda", marks=pytest.mark.gpu)
SOME = [ls.AdamWConfig(), ls.LambConfig(), ls.AdanConfig(grad_clipping={"norm": 1})]


@pytest.mark.parametrize("device", [CPU, GPU])
@pytest.mark.parametrize("seed", range(int(os.environ.get("DRAWN_BATCHES", "36"))))
def test_a_kernel_gives_what_plain_torch_does(seed, device):
    back_ends.assert_like_plain_torch(seed, device)


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="no Triton")
@needs(torch="2.8")
@pytest.mark.parametrize("task", ["interpret", "compile"])
def test_tritons_kernels_without_a_gpu(task, tmp_path):
    switches = {"TRITON_INTERPRET": str(int(task == "interpret")), "TRITON_CACHE_DIR": str(tmp_path)}
    printed = run(sys.executable, back_ends.__file__, task, env=os.environ | switches).stdout
    assert task == "interpret" or {line.split()[-1] for line in printed.splitlines()} == {"80", "90", "gfx942"}


def stepped(config, dtype=torch.bfloat16, steps=3, optimizer=None, size=20 * kernel.CHUNK + 3):
    if optimizer is None:
        optimizer = config.init([nn.Parameter(torch.linspace(-1, 2, each).to(dtype)) for each in (size, 5)], lr=0.01)
    for _ in range(steps):
        for param in optimizer.param_groups[0]["params"]:
            param.grad = param.detach().sin()
        optimizer.step()
    return optimizer


def outcome(optimizer):
    return optimizer.param_groups[0]["params"], list(optimizer.state.values())


@needs_numba
@pytest.mark.parametrize("config", SOME, ids=name)
def test_it_is_the_default_and_gives_the_same_bits_on_any_number_of_threads(config):
    outcomes = []
    for threads in (2, 3, 1):
        torch.set_num_threads(threads)
        with patch.object(update, "run_kernel", wraps=update.run_kernel) as run_kernel:
            outcomes.append(outcome(stepped(config)))
        assert (torch.get_num_threads(), run_kernel.call_count >= 3) == (threads, True)
    torch.testing.assert_close(outcomes[:2], [outcomes[2]] * 2, rtol=0, atol=0)
    assert all(update._verdicts.values())


def stepped_adafactor(seed, compiled):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    config = ls.AdafactorConfig(
        compiled=compiled,
        relative_step=draw.random() < 0.5,
        scale_parameter=draw.random() < 0.5,
        weight_decay=draw.choice([0, 0.1]),
        clip_threshold=draw.choice([0.5, 100]),
        grad_clipping=draw.choice([None, {"norm": 1}]),
    )
    shapes = [(), (7,), (33,), (1, 9), (9, 1), (31, 17), (3, 2, 5, 3), (2, 3, 8, 9), (300, 257), (2, 8)]
    params = [nn.Parameter(torch.randn(math.prod(each) + 1, generator=generator)[1:].view(each)) for each in shapes]
    optimizer = config.init(params, lr=0.6)
    for _ in range(4):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator) * draw.choice([0, 1e-12, 1, 1e6])
        params[-1].grad[0, 0] = torch.nan
        optimizer.step()
    return outcome(optimizer)


@needs_numba
@pytest.mark.parametrize("seed", range(8))
def test_adafactors_kernel_gives_what_plain_torch_does_and_the_same_bits_on_any_number_of_threads(seed):
    from lightning_sched.optim.step import numba_adafactor

    outcomes = []
    for threads in (2, 1):
        torch.set_num_threads(threads)
        with patch.object(numba_adafactor, "launch", wraps=numba_adafactor.launch) as launch:
            outcomes.append(stepped_adafactor(seed, compiled=None))
        assert launch.call_count >= 8, "vectors and matrices, four times"
    torch.testing.assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)
    (weights, moments), (plain_weights, plain_moments) = outcomes[0], stepped_adafactor(seed, compiled=False)
    torch.testing.assert_close(weights, plain_weights, rtol=1e-4, atol=1e-5, equal_nan=True)
    torch.testing.assert_close(moments, plain_moments, rtol=1e-4, atol=0, equal_nan=True)


@needs_numba
@pytest.mark.parametrize("first", [False, True])
def test_a_checkpoint_moves_between_the_kernel_and_plain_torch(first):
    before = stepped(ls.AdanConfig(compiled=first), torch.float32)
    after = ls.AdanConfig(compiled=not first).init([nn.Parameter(each.clone()) for each in outcome(before)[0]])
    after.load_state_dict(*save(before))
    with patch.object(update, "run_kernel", wraps=update.run_kernel) as run_kernel:
        stepped(None, optimizer=after)
    assert run_kernel.called != first
    torch.testing.assert_close(outcome(after), outcome(stepped(None, optimizer=before)), rtol=1e-4, atol=1e-5)


@needs_numba
def test_a_gradient_scaler_unscales_and_skips_as_with_torch():
    weight, scaler = nn.Parameter(torch.zeros(40)), torch.amp.GradScaler("cpu")
    optimizer = ls.RmsPropConfig(alpha=0, momentum=0, epsilon=1).init([weight], lr=0.5)
    for factor in (1, torch.inf, 3):
        optimizer.zero_grad()
        scaler.scale(factor * weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == [-0.5 * (1 / 2 + 3 / 4)] * 40


@needs_numba
@pytest.mark.parametrize("change", ["new memory", "strided", "another dtype", "overlapping", "shared moments"])
def test_a_tensor_that_changes_between_steps_is_updated_as_by_plain_torch(change):
    def changed(config):
        optimizer = stepped(config, torch.float32, size=5)
        (first, second), states = outcome(optimizer)
        kept = first.data
        match change:
            case "new memory":
                first.data = first.data.clone()
            case "strided":
                first.data = first.data.repeat_interleave(2)[::2]
            case "another dtype":
                first.data = first.data.double()
            case "overlapping":
                both = torch.linspace(0, 1, 7)
                first.data, second.data = both[:5], both[2:]
            case "shared moments":
                states[1]["exp_avg"] = states[0]["exp_avg"]
        return outcome(stepped(None, optimizer=optimizer, steps=1)), kept

    torch.testing.assert_close(changed(ls.LionConfig()), changed(ls.LionConfig(compiled=False)))


@needs_numba
def test_a_kernel_that_disagrees_with_plain_torch_is_not_used(monkeypatch):
    expected = outcome(stepped(ls.LionConfig(compiled=False), torch.float32))
    monkeypatch.setattr(update, "_verdicts", {})
    monkeypatch.setattr(update, "run_kernel", lambda _, __, batch, *more: batch.params[0].zero_() is not None)
    torch.testing.assert_close(outcome(stepped(ls.LionConfig(), torch.float32)), expected)


class Operations(TorchDispatchMode):
    """Counts torch's operations, and finds the largest tensor that any has made."""

    count = largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {each.untyped_storage().data_ptr() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        made = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.untyped_storage().data_ptr() not in given]
        self.count += function is not torch.ops.aten._local_scalar_dense.default and not function.is_view
        self.largest = max([self.largest, *(each.numel() for each in made)])
        return result


def second_step(config, shapes, dtype=torch.float32):
    params = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
    optimizer = stepped(None, optimizer=config.init(params, lr=0.01), steps=2)
    with Operations() as operations:
        optimizer.step()
    return operations


@pytest.mark.parametrize("config", [each for each in back_ends.WITH_FORMULAS if each is not ELEMENTWISE[3]], ids=name)
def test_plain_torch_takes_as_many_calls_for_many_tensors_as_for_a_few(config):
    """On a GPU each is a launch. Only clipping by each tensor's norm needs calls for each."""
    few, many = (second_step(config.with_compiled(False), [(4, 4)] * count).count for count in (2, 20))
    assert few == many


@pytest.mark.parametrize("config", back_ends.WITH_FORMULAS, ids=name)
def test_a_rate_on_a_device_gives_the_same_step_and_no_calls_for_each_tensor(config, monkeypatch):
    monkeypatch.setattr(update, "_is_trusted", lambda *_: False)
    config = config.with_compiled(False)
    expected = outcome(stepped(config, torch.float32, size=9))
    monkeypatch.setattr("lightning_sched.optim.optimizer.rate_of", lambda group: torch.tensor(group["lr"]))
    torch.testing.assert_close(outcome(stepped(config, torch.float32, size=9)), expected)
    few, many = (second_step(config, [(4, 4)] * count).count for count in (2, 20))
    assert few == many or config.grad_clipping


@pytest.mark.parametrize(("compiled", "dtype"), [(None, torch.bfloat16), (False, torch.float32)])
@pytest.mark.parametrize("config", [*ELEMENTWISE, ls.AdafactorConfig(), SOME[2]], ids=name)
def test_a_step_makes_no_temporary_as_large_as_a_tensor(config, compiled, dtype):
    assert second_step(config.with_compiled(compiled), [(1100, 1000)], dtype).largest <= 2**20


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_adafactor_keeps_small_updates_to_a_16_bit_matrix_that_it_takes_in_blocks(dtype):
    start, grad = torch.randn(2, 1100, 1000, generator=torch.Generator().manual_seed(0)).to(dtype)
    moves = []
    for weight in (nn.Parameter(start.clone()), nn.Parameter(start.double())):
        weight.grad, optimizer = grad.to(weight.dtype), ls.AdafactorConfig(weight_decay=0.5).init([weight], lr=1e-4)
        for _ in range(3):
            optimizer.step()
        moves.append(weight.double() + optimizer.state[weight].get("compensation", 0) - start)
    assert (moves[0] - moves[1]).norm() < 0.02 * moves[1].norm()


STEPS = """
import sys, torch, lightning_sched as ls
assert "numba" not in sys.modules
{}
weight = torch.zeros(100_000, requires_grad=True)
weight.grad = torch.ones_like(weight)
torch.set_num_threads(2)
optimizer = ls.LionConfig().init([weight], lr=0.5)
optimizer.step()
for _ in torch.utils.data.DataLoader(range(2), num_workers=1):
    optimizer.step()
print(weight.unique().tolist())
try:
    ls.LionConfig(compiled=True).init([weight], lr=0.5).step()
except ls.ConfigError as error:
    print(error)
"""


def test_without_numba_the_default_works_and_compiled_says_what_to_install():
    weights, error = run(sys.executable, "-c", STEPS.format('sys.modules["numba"] = None')).stdout.splitlines()
    assert weights == "[-1.5]"
    assert error.startswith("optimizer.compiled: needs numba")
    assert ".[fast]" in error


@needs_numba
@pytest.mark.parametrize("is_writable", [True, False])
def test_it_is_cached_if_it_can_be_and_steps_on_after_a_loader_has_forked(is_writable):
    Path("file").touch()
    home = os.environ | {"XDG_CACHE_HOME": str(Path("cache" if is_writable else "file/cache").absolute())}
    assert run(sys.executable, "-c", STEPS.format(""), env=home).stdout == "[-1.5]\n"
    if is_writable:
        again = run(sys.executable, "-c", STEPS.format(""), env=home | {"NUMBA_DEBUG_CACHE": "1"}).stdout
        assert (again.count("data loaded"), "saved" in again) == (2, False)
        for entry in Path("cache").rglob("*.nb?"):
            entry.write_bytes(b"")
        assert run(sys.executable, "-c", STEPS.format(""), env=home).stdout == "[-1.5]\n"
        assert not list(Path("cache").rglob("*.nb?"))


@needs_numba
def test_numbas_switch_for_debugging_leaves_the_step_to_torch():
    switch = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    assert run(sys.executable, "-c", STEPS.format(""), env=switch).stdout == "[-1.5]\n"


@pytest.mark.parametrize("limit", [1e3, 1e39])
def test_extreme_settings_and_a_masked_logit(limit):
    weight = nn.Parameter(torch.tensor([1.0, -torch.inf]))
    optimizer = ls.AdamWConfig(beta_1=0, beta_2=0, grad_clipping={"norm": limit}).init([weight], lr=0.1)
    for size in (100, 5e-6):
        weight.grad = torch.tensor([size, 0.0])
        optimizer.step()
    assert weight.tolist() == pytest.approx([1 - 0.1 - 0.1 / 3, -torch.inf], rel=1e-4)


@pytest.mark.parametrize("compiled", [None, False])
def test_adafactor_with_an_unused_row_an_overflow_and_a_new_shape(compiled):
    table, bias = nn.Parameter(torch.ones(2, 8)), nn.Parameter(torch.ones(2))
    optimizer = ls.AdafactorConfig(compiled=compiled, scale_parameter=False).init([table, bias], lr=0.125)
    for size in (2e19, 1, 1):
        table.grad, bias.grad = torch.tensor([[0.0], [1e10]]).repeat(1, 8), torch.tensor([size, 1.0])
        optimizer.step()
    assert table[:, 0].tolist() == pytest.approx([1, 1 - 3 * 0.125])
    assert bias[0].isnan(), "and not frozen in silence"
    table.data = torch.ones(3)
    table.grad = torch.ones(3)
    with pytest.raises(ls.ConfigError, match="After resizing a parameter"):
        optimizer.step()
