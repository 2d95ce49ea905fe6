"""Programs depend on every line of data/public_api.txt. A line may change only with an entry in the changelog."""

import inspect

import hydra
import torch
from omegaconf import OmegaConf

import lightning_sched as ls
from lightning_sched.cli.overrides import HYDRA_ARGUMENTS
from lightning_sched.config.base import field_names
from lightning_sched.plan.options import Options

from support.harness import DATA, ROOT


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name[0] != "_"])


def python_names():
    for name in ls.__all__:
        item = getattr(ls, name)
        if name in ("Duration", "Phase", "ScheduleWarning"):  # never constructed by users
            yield name
        elif item.__name__ != name:
            yield f"{name} = {item.__name__}"
        else:
            yield f"{name}{signature(item.__init__ if name == 'ConfigError' else item)}"
        if inspect.isclass(item) and item.__name__ == name != "ScheduleCallback":
            is_union = name in ("LrSchedulerConfig", "OptimizerConfig")
            for member in sorted(dir(item) if is_union else vars(item).keys() - {"curve", "validate"}):
                if member[0] != "_" and inspect.isroutine(getattr(item, member)):
                    yield f"{name}.{member}{signature(getattr(item, member))}"


def command_keys():
    for path in sorted((ROOT / "conf").glob("*/*.yaml")):
        yield f"{path.parent.name}={path.stem}"
    with hydra.initialize_config_module("lightning_sched.conf", **HYDRA_ARGUMENTS):
        for key, node in OmegaConf.to_container(hydra.compose("show")).items():
            is_spelled_out = isinstance(node, dict) and "type" not in node
            yield f"{key}: {' '.join(node)}" if is_spelled_out else key
    app_keys = OmegaConf.load(ROOT / "conf" / "lightning_sched_keys.yaml")
    yield "app entries: " + " ".join(path.stem for path in sorted((ROOT / "conf").glob("lightning_sched*.yaml")))
    yield "app keys: " + " ".join(key for key in app_keys if key not in ("defaults", "model"))


def test_the_public_names_are_the_pinned_ones():
    assert [*python_names(), *command_keys()] == (DATA / "public_api.txt").read_text().splitlines()


def test_format_1_files_open_whole():
    expected = ls.Cooldown(
        ls.Warmup(ls.Sequential([0.1, ls.Cosine(0.1, "2ep", hold=True)], ["-50%"]), "5%"), 100, shape="sqrt"
    )
    assert [ls.LrSchedulerConfig.load(DATA / f"format_1.{suffix}") for suffix in ("json", "yaml")] == [expected] * 2
    assert torch.load(DATA / "format_1_hyperparameters.pt", weights_only=True) == [expected, ls.SgdConfig(momentum=0.9)]


def test_each_option_is_an_argument_of_both_adapters_and_a_key_of_the_command_and_of_an_app():
    options = set(field_names(Options))
    for adapter in (ls.ScheduleCallback, ls.Scheduler):
        assert options < set(inspect.signature(adapter).parameters)
    with hydra.initialize_config_module("lightning_sched.conf", **HYDRA_ARGUMENTS):
        for config in map(hydra.compose, ("train", "lightning_sched_keys")):
            assert options - set(config.callback) == {"budget"} < set(config)
