import os
import shutil
import sys

import pytest
import torch
from torch import nn

import lightning_sched as ls

from support.commands import run
from support.harness import needs
from support.loops import save
from support.optimizers import ALL, name

pytestmark = needs(torch="2.6")
needs_a_compiler = pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "c++")), reason="no C++ compiler")

# On the CPU each graph takes seconds to compile, so one config stands for each rule.
CASES = [pytest.param(config, "cpu", id=name(config)) for config in {name(each): each for each in ALL}.values()]
CASES += [pytest.param(config, "cuda", id=f"{name(config)}-cuda", marks=pytest.mark.gpu) for config in ALL]


def train(config, device, dtype, switch_at=None):
    """The rate and the settings change at each step. From the second on, nothing may be compiled."""
    generator = torch.Generator().manual_seed(0)
    params = [nn.Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in [(9, 7), (33, 5)]]
    optimizer = config.init(params)
    for step in range(6):
        if step == switch_at:
            optimizer, (state,) = config.with_compiled(False).init(params), save(optimizer)
            optimizer.load_state_dict(state)
            assert not optimizer.groups_with_flags()[0]["compiled"]
        group = optimizer.param_groups[0]
        group.update(lr=0.01 * step, weight_decay=0.1 * step)
        if "betas" in group:
            group["betas"] = (0.9 - 0.1 * step, *group["betas"][1:])
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(device, dtype)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            optimizer.step()
    return params, list(optimizer.state.values())


@needs_a_compiler
@pytest.mark.parametrize(("config", "device"), CASES)
def test_it_gives_the_same_weights_and_state_and_compiles_once(config, device):
    expected = train(config, device, torch.float32)
    for switch_at in (None, 3):
        ours = train(config.with_compiled(True), device, torch.float32, switch_at)
        torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-4)


@needs_a_compiler
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_keeps_the_small_updates_of_16_bit_weights(device):
    def exact_weights(is_compiled):
        param = nn.Parameter(torch.linspace(0.5, 2, 999, device=device).bfloat16())
        optimizer, param.grad = ls.AdamWConfig(compiled=is_compiled).init([param], lr=2e-5), torch.ones_like(param)
        for _ in range(300):
            optimizer.step()
        return param.float() + optimizer.state[param]["compensation"]

    expected = torch.linspace(0.5, 2, 999, device=device).bfloat16().float() - 300 * 2e-5
    torch.testing.assert_close([exact_weights(True), exact_weights(False)], [expected] * 2, atol=2e-4, rtol=0)


WITHOUT_A_COMPILER = """
import torch, lightning_sched as ls
model = torch.nn.Linear(3, 3)
model(torch.ones(3)).sum().backward()
ls.LionConfig().init(model, lr=0.1).step()
try:
    ls.LionConfig(compiled=True).init(model, lr=0.1).step()
except ls.ConfigError as error:
    print(error)
"""


def test_without_a_compiler_the_default_works_and_compiled_is_a_clear_error(tmp_path):
    environment = os.environ | {"CXX": "missing", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    message = run(sys.executable, "-c", WITHOUT_A_COMPILER, env=environment).stdout
    assert message.startswith("optimizer.compiled: torch.compile has failed. It needs a C++ compiler")


@needs_a_compiler
def test_a_masked_logit_stays_masked_without_decay():
    logits = nn.Parameter(torch.tensor([0.0, -torch.inf, 0.0]))
    logits.softmax(0)[0].backward()
    ls.SgdConfig(compiled=True).init([logits], lr=1.0).step()
    assert logits.tolist() == [-0.25, -torch.inf, 0.25]
