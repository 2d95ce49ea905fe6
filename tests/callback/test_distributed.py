import json
import sys
from itertools import accumulate
from pathlib import Path

import pytest

from lightning_sched import Cosine, Linear, ScheduleCallback

from support import two_ranks
from support.commands import fork
from support.harness import close, cosine, fit, needs
from support.two_ranks import Network, train_network


def on_both_ranks(name):
    return [json.loads(Path(f"{name}.{rank}.json").read_text()) for rank in (0, 1)]


def assert_rates_and_resume(name):
    assert on_both_ranks(name) == [close(cosine(0.1, 8))] * 2
    assert on_both_ranks(f"{name}_resumed") == [close(cosine(0.01, 8, 3))] * 2


def assert_like_one_process(name, model):
    assert on_both_ranks(name) == [pytest.approx(model.weights(), abs=1e-5)] * 2, name


def test_ddp_and_zero():
    output = fork(sys.executable, two_ranks.__file__, "ddp").stderr
    assert_rates_and_resume("ddp")
    assert_rates_and_resume("zero")
    assert on_both_ranks("plateau") == on_both_ranks("training_plateau") == [close([0.1, 0.1, 0.05, 0.025])] * 2
    assert ["the ranks' epochs differ in length" in error for error in on_both_ranks("uneven")] == [True, True]
    assert on_both_ranks("uneven_by_steps") == [close([0.1] * 4 + [0.05] * 2 + [0.025] * 2)] * 2
    for name in ("schedules", "callables", "one_fails"):
        errors = on_both_ranks(name)
        assert "the ranks have different schedules" in errors[1][0]
        assert [rates for _, rates in errors] == [[], []]
    for name in two_ranks.OPTIMIZERS:
        assert_like_one_process(f"ddp_{name}", train_network(Network(name)))
    assert on_both_ranks("ddp_bf16") == [train_network(Network("adamw"), precision="bf16-true").weights()] * 2
    assert (output.count("will rise again"), output.count("resumes at step 3")) == (1, 2), "rank 0 alone speaks"
    # On one device the rest of the epoch is twice as long.
    assert fit(Cosine(0.1), max_epochs=2, ckpt="ddp/step=3.ckpt").rates == close(cosine(0.1, 16, 3))


def test_ddp_spawn():
    fork(sys.executable, two_ranks.__file__, "spawn")
    assert_rates_and_resume("spawn")


@needs(torch="2.6")
def test_fsdp2():
    fork(sys.executable, two_ranks.__file__, "fsdp")
    for name in two_ranks.OPTIMIZERS.keys() - {"lbfgs"}:
        assert_like_one_process(f"fsdp_{name}", train_network(Network(name), save=f"single_{name}"))
        assert on_both_ranks(f"fsdp_{name}_resumed") == on_both_ranks(f"fsdp_{name}")
    assert on_both_ranks("fsdp_full_resumed") == on_both_ranks("fsdp_full") == on_both_ranks("fsdp_adamw")
    for name in ("adamw", "lamb", "adafactor", "muon"):
        assert on_both_ranks(f"bf16_{name}_resumed") == on_both_ranks(f"bf16_{name}")
        assert on_both_ranks(f"bf16_{name}")[0] == pytest.approx(on_both_ranks(f"fsdp_{name}")[0], abs=0.02)
    for name in ("lamb", "adafactor"):
        assert on_both_ranks(f"odd_{name}") == [pytest.approx(two_ranks.odd_shapes(name, False), abs=1e-5)] * 2
    regrouped = Network("adamw", rules=[{"match": "net.2.*", "lr_scale": 0.5}])
    assert_like_one_process("fsdp_regrouped", train_network(regrouped, ckpt="single_adamw/step=2.ckpt"))
    assert_like_one_process("fsdp_clipped", train_network(Network("sgd"), gradient_clip_val=0.01))
    assert "the checkpoint lacks" in Path("fsdp_retyped.txt").read_text()
    assert "resume with the saved groups" in Path("fsdp_split.txt").read_text()


def test_budgets():
    fork(sys.executable, two_ranks.__file__, "budgets")
    sizes = [sum(two_ranks.uneven_tokens(rank, 2 * step + i) for rank in (0, 1) for i in (0, 1)) for step in range(9)]
    before = [tokens for tokens in accumulate(sizes, initial=0) if tokens < 400]
    rates = [0.1 * (1 - tokens / 400) for tokens in before]
    assert on_both_ranks("tokens") == [close(rates)] * 2
    assert on_both_ranks("collectives") == [2 * len(rates)] * 2, "one for each batch"
    assert on_both_ranks("mid_resumed") == [close(rates[2:])] * 2
    assert on_both_ranks("observed") == [0.5, 0.5]
    assert on_both_ranks("differ") == [[1, "the ranks have different schedules"]] * 2
    assert on_both_ranks("own_counts") == [[1, "the ranks give step() different co"]] * 2
    assert on_both_ranks("scaled_alike") == [close([0.05, 0.0375, 0.025, 0.0125])] * 2
    assert on_both_ranks("uneven") == [close([0.05] * 4), close([0.075] * 4)]
    for name in ("scaled_apart", "cooled_apart"):
        assert all("not every rank has been steered in the same way" in each for each in on_both_ranks(name))
    assert on_both_ranks("tokens_resumed") == [close(rates[3:])] * 2
    assert on_both_ranks("bad_count") == [
        "another rank's count of tokens or samples is not a whole number of 0 or more",
        "count_tokens: must be 0 or more, got -1",
    ]
    for name in ("time", "scheduler_time", "tensor_parallel"):
        assert on_both_ranks(name) == [close([0.1, 0.075, 0.05, 0.025])] * 2, name

    on_one = ScheduleCallback(Linear(0.1, 0.0), budget="400 tokens", count_tokens=lambda batch: 50)
    resumed = fit(on_one, data=100, max_epochs=-1, ckpt="tokens/step=3.ckpt")
    assert resumed.rates == close([0.1 * (1 - tokens / 400) for tokens in range(before[3], 400, 50)])
