"""`Scheduler` in other people's loops. Each run is saved after three of its eight updates, and resumed."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.optim import SGD

from lightning_sched import Cosine, Scheduler

from support import framework_loops
from support.commands import fork
from support.harness import close, cosine, messages, needs

EXPECTED = {"whole": close(cosine(0.1, 8)), "resumed": close(cosine(0.1, 8, 3))}


@pytest.mark.parametrize("name", ["fabric", "accelerate", "distributed_checkpoint"])
@pytest.mark.parametrize("optimizer", framework_loops.OPTIMIZERS)
def test_on_one_process(name, optimizer, caplog):
    assert framework_loops.run_and_resume(getattr(framework_loops, f"in_{name}"), optimizer) == EXPECTED
    assert not messages(caplog)


def test_on_two_processes():
    output = fork(sys.executable, framework_loops.__file__).stderr
    for rank in (0, 1):
        report = json.loads(Path(f"{rank}.json").read_text())
        assert report.pop("plateau") == close([0.1, 0.1, 0.05, 0.025])
        assert "once for each process, as after Accelerate's" in report.pop("prepared_by_mistake")
        assert "wrap the model again" in report.pop("unfrozen_too_early")
        assert report.pop("steered") == close(0.05)
        for name in ("steered_on_one_rank", "steered_twice_on_one_rank"):
            assert ("on every rank" in report.pop(name, "")) == (rank == 0)
        assert report.pop("joined") == close([0.1, 0.05][rank])
        assert report.pop("rolled_back") == close(0.1)
        assert report.pop("zero") == close(cosine(0.01, 8, 3))
        assert report.pop("unfreezing") == [close([0, 0.2, 0, *[2, 0.2, 0.2] * 2])] * 3
        assert list(report.values()) == [EXPECTED] * 6
    assert output.count("Scheduler resumes") == 1 + 3, "rank 0 alone speaks"


@needs(torch="2.6")  # transformers refuses to resume on an older one
@pytest.mark.parametrize("accumulation", [1, 8])
def test_under_transformers_trainer(accumulation, caplog):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))

        def forward(self, labels):
            return {"loss": self.w.sum()}

    def train(checkpoint=None):
        model = Model()
        optimizer = SGD(model.parameters())
        scheduler = Scheduler(optimizer, Cosine(0.1), module=model, total_steps=8, on_resume="error")
        arguments = transformers.TrainingArguments(
            "run",
            max_steps=8,
            gradient_accumulation_steps=accumulation,
            max_grad_norm=0,
            save_steps=3,
            logging_steps=1,
            use_cpu=True,
            report_to=[],
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=[{"labels": 0}] * 512, optimizers=(optimizer, scheduler)
        )
        trainer.train(checkpoint)
        return model.w.item(), [row["learning_rate"] for row in trainer.state.log_history if "learning_rate" in row]

    assert train() == train("run/checkpoint-3") == (close(-sum(cosine(0.1, 8))), close(cosine(0.1, 8)))
    assert not messages(caplog)
