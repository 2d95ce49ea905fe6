import pytest

from support.commands import command_without_torch
from support.harness import BURN


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "did you mean train?"),
        ("train schedule=cosin", "schedule: 'cosin' is not an option; did you mean cosine?"),
        ("train schedule.inital_lr=1", "schedule.inital_lr: cosine has no such field; did you mean initial_lr?"),
        ("train +schedule.inital_lr=1", "schedule.inital_lr: cosine has no such field; did you mean initial_lr?"),
        ("train schedule=composed schedule.schedulers.1.minlr=1", "schedule.schedulers.1.minlr: cosine has no such"),
        ("show schedule=wsd lr=1 schedule.scheduler.scheduler.lr=2", "lr: sets schedule.scheduler.scheduler.lr, which"),
        ("train schedule.min_lr=abc", "schedule.min_lr: Value 'abc'"),
        ("train optimizer=sgd optimizer.momentum=9", "optimizer.momentum.momentum: must be at least 0 and below 1"),
        ("train warmpu=5%", "did you mean warmup?"),
        ("train warmup=0.05", 'warmup: 0.05 is not a whole number of updates; round it, or write "5%"'),
        ("train lr=0,001", "lr: 0,001 is ambiguous; write decimals with a point"),
        ("train lr=-1", "lr: must be 0 or more"),
        ("train lr=1e-3 schedule=noam", "lr: noam has no single rate; set schedule.factor instead"),
        ("train lr=1e-3 schedule.initial_lr=1e-2", "keep one of the two"),
        ("train schedule=noam warmup=5%", "warmup: noam has a warmup of its own"),
        ("train schedule=one_cycle warmup=5%", "give one_cycle the length as pct_start"),
        ("train schedule=noam schedule.lr=1e-3", "set factor"),
        (
            "train warmup=10 warmup.max_lr=3e-3",
            "warmup.max_lr: warmup has no such field; the peak rate is set with lr=",
        ),
        ("train optimizer=nadam", "optimizer._target_=torch.optim."),
        ("show optimizer=lbfgs groups=no_decay", "groups: lbfgs takes all parameters at once"),
        (f"train lr=1e-3 schedule_file={BURN}/saved/warmup_cosine.json", "lr: has no effect beside schedule_file"),
        (f"train schedule_file={BURN}/saved/rmsprop.json", "rmsprop.json: schedule: these are the fields of optimizer"),
        (f"train optimizer_file={BURN}/saved/rmsprop.json", "name its type with optimizer="),
        ("train schedule=step schedule.gamma=1e30", "schedule.gamma: the value would overflow"),
        ("train trainer.max_epochs=-1 warmup=5%", "warmup: is 5% of the run, which needs total_steps; set"),
        ("train trainer.max_epoch=3", "did you mean max_epochs?"),
        ("train +trainer.max_epoch=3", "did you mean max_epochs?"),
        ("train trainer.precision=17", "trainer.precision: '17' is not an option"),
        ("train callback.on_resume=cfg", "callback.on_resume: 'cfg' is not an option"),
        ("train groups=[{mach:a}]", "groups.0.mach: param_group has no such field; did you mean match?"),
        ("train model.heads=5", "model.width: must be a multiple of model.heads"),
        ("train model._target_=nowhere.Net", "model._target_: there is no module 'nowhere'"),
        ("train data.path=gone.txt", "data.path: there is no file"),
        ("train ckpt_path=gone.ckpt", "ckpt_path: there is no checkpoint"),
        ("train logger=wandb", "logger: 'wandb' is not an option"),
        ("train lr", "lr"),
        ("train schedule=3e-4", "write schedule=constant lr=3e-4"),
        ("train optimizer=null", "choose from adafactor"),
        ("train schedule=a.json", "write schedule_file=a.json"),
        ("train schedule.type=linear", "select it with schedule="),
        ("train ~groups", "groups: cannot be removed"),
        ("train optimizer.lr=0.1", "the rate is set with lr="),
        ("train optimizer._target_=mine.Adam optimizer.lr=0.1", "optimizer.lr: the schedule overwrites it"),
        ("train optimizer=sgd optimizer.nesterov=true", "did you mean momentum.nesterov?"),
        (
            "train optimizer.grad_clipping.norm=1 optimizer.grad_clipping=null",
            "would undo optimizer.grad_clipping.norm",
        ),
        ("train callback.relative=true", "callback.relative: "),
        ("show trainer.max_epochs=3", "callback.steps_per_epoch"),
        ("show warmup=1ep", "warmup: is 1ep, in epochs"),
        ("show output=a.pdf", "output: 'a.pdf' must end in one of"),
        ("show output=gone/a.csv", "cannot be written: No such file"),
    ],
    ids=lambda value: value.replace(str(BURN), "")[:40],
)
def test_a_mistake_is_one_line_before_lightning_is_imported(line, message):
    result = command_without_torch(line, check=False)
    assert result.returncode == 1
    (error,) = result.stderr.splitlines()
    assert error.startswith("error: ")
    assert message in error
