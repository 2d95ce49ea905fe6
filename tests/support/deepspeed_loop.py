"""`Scheduler` in a plain DeepSpeed loop on one rank. `python -m support.deepspeed_loop` writes what each run gave."""

import json
import os
import socket
from functools import partial
from pathlib import Path

from support import offline  # noqa: F401

# isort: split
import torch
from torch import nn

import lightning_sched as ls

from support.scenarios import outcome_of

UPDATES = 40  # enough for a false warning of the loop's pace


def loop(stage, is_early=False, decay=0.5, layers=("0", "1"), saves=False, loads=False, **options):
    """`stage=None` is the same loop without DeepSpeed. `is_early` makes the Scheduler before DeepSpeed's engine."""
    calls, more = options.pop("calls", lambda update: 1), options.pop("config", {})
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    named = [pair for layer in layers for pair in model.named_parameters() if pair[0].startswith(layer)]
    optimizer = ls.AdamWConfig(weight_decay=decay).init(named, groups="no_decay")
    make_scheduler = partial(ls.Scheduler, **{"schedule": ls.Linear(0.01, 0), "total_steps": UPDATES} | options)
    scheduler = make_scheduler(optimizer) if is_early else None
    if stage is not None:
        zero = {"stage": stage, "overlap_comm": False, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_allow_untested_optimizer": True, "gradient_clipping": 0}
        model, optimizer, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, config=config | {"zero_optimization": zero} | more
        )
    copies = [each for group in optimizer.param_groups for each in group["params"]]
    is_untouched = not optimizer.state and all((each == each.bfloat16()).all() for each in copies)
    scheduler = scheduler or make_scheduler(optimizer)
    if loads:
        scheduler.load_state_dict(model.load_checkpoint(f"stage_{stage}")[1]["scheduler"])
    inputs = torch.eye(4, dtype=next(model.parameters()).dtype)
    for update in range(scheduler.last_epoch, UPDATES):
        loss = (model(inputs) - 1).square().mean() * (update != 3)  # a resume starts with a gradient of 0
        if stage is None:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        else:
            model.backward(loss)
            model.step()
        if saves and update == 2:  # before its call
            model.save_checkpoint(f"stage_{stage}", client_state={"scheduler": scheduler.state_dict()})
        for _ in range(calls(update)):
            scheduler.step()
    with torch.no_grad():
        outputs = model(inputs).flatten().tolist()
    decays = [group["weight_decay"] for group in optimizer.param_groups]
    return {"outputs": outputs, "decays": decays, "was_untouched_at_the_start": is_untouched}


RUNS = {
    "late": {"saves": True},
    "early": {"is_early": True},
    "resumed": {"loads": True, "on_resume": "error"},
    "resumed_early": {"loads": True, "is_early": True},
    "changed": {"loads": True, "decay": 0.1},
    "reordered": {"loads": True, "layers": ("1", "0")},
    "too_often": {"calls": lambda update: 4},
    "too_seldom": {"calls": lambda update: update % 5 == 0},
    "past_the_end": {"schedule": 0.01, "total_steps": 5},
    "lapsing": {"calls": lambda update: update not in (35, 36)},
}

if __name__ == "__main__":
    import deepspeed  # only here, since pytest imports this file in every environment

    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_PORT=str(free.getsockname()[1]))
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    outcomes = {"plain": outcome_of(partial(loop, None))}
    outcomes["bfloat16"] = outcome_of(partial(loop, 0, is_early=True, config={"bf16": {"enabled": True}}))
    for stage in (2, 3):
        outcomes[stage] = {name: outcome_of(partial(loop, stage, **run)) for name, run in RUNS.items()}
    Path("outcomes.json").write_text(json.dumps(outcomes))
    os._exit(0)  # a gloo thread can abort the interpreter's shutdown
