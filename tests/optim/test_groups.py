import copy
import json
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from lightning_sched import (
    AdamWConfig,
    ConfigError,
    LayerDecay,
    LBFGSConfig,
    ModuleLrSchedulerConfig,
    MuonConfig,
    ParamGroup,
    SgdConfig,
    param_groups,
)

from support.harness import Probe, burn_lines, close, fit


def network():
    torch.manual_seed(0)
    blocks = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    return nn.Sequential(OrderedDict(stem=nn.Linear(4, 4, bias=False), blocks=blocks, head=nn.Linear(4, 4)))


def by_parameter(groups, key, default=None):
    return {name: group.get(key, default) for group in groups for name in group["parameter_names"]}


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2, 4)).square().sum().backward()
    optimizer.step()


@pytest.mark.parametrize("builder", ["init", "param_groups"])
@pytest.mark.parametrize("line", burn_lines("groups.jsonl"))
def test_burns_rates_for_each_parameter_in_a_trainer(line, builder):
    config = ModuleLrSchedulerConfig.parse(line["config"])
    builders = {
        "init": lambda module: SgdConfig().init(module, groups=config.groups),
        "param_groups": lambda module: torch.optim.SGD(param_groups(module, config.groups)),
    }
    model = Probe(builders[builder], names=())
    model.backbone, model.head = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), nn.Linear(1, 1)
    fit(config.base, model.double(), max_steps=4)
    for name, expected in zip(line["parameters"], zip(*line["lrs"])):
        assert model.moves[name] == close(list(expected))
    assert json.loads(str(config)) == line["config"]


def test_burns_matchers_at_their_edges():
    def rules(matcher):
        groups = [{"group": {"matcher": matcher}, "scheduler": 0.1}]
        return ModuleLrSchedulerConfig.parse({"base": 0.1, "scheduler_groups": groups}).groups

    groups = param_groups(network(), rules({"Path": {"Regex": ["(?i)HEAD", r"bias\z"]}}))
    assert groups[1]["parameter_names"] == ["head.bias"]
    with pytest.raises(ConfigError, match="Explicit holds Burn's parameter ids"):
        rules({"Explicit": [1]})


def test_rules_combine_and_the_last_wins():
    rules = [
        LayerDecay(0.5, layers="blocks.*"),
        ParamGroup(max_ndim=1, weight_decay=0),
        ParamGroup(match="*", lr_scale=3),
        ParamGroup(name="top", regex=r"^(head|blocks\.1)", exclude="*.bias", lr_scale=10),
    ]
    groups = AdamWConfig(weight_decay=0.1).init(network(), lr=1, groups=rules).param_groups
    assert by_parameter(groups, "lr") == {
        "stem.weight": 3 / 8,
        "blocks.0.weight": 3 / 4,
        "blocks.0.bias": 3 / 4,
        "blocks.1.weight": 10 / 2,
        "blocks.1.bias": 3 / 2,
        "head.weight": 10,
        "head.bias": 3,
    }
    assert all(decay == (0 if "bias" in name else 0.1) for name, decay in by_parameter(groups, "weight_decay").items())
    assert by_parameter(groups, "name")["blocks.1.weight"] == "layer1.top"


def test_equal_settings_share_a_group():
    groups = AdamWConfig().init(network(), groups=["no_decay", {"match": "head.*", "weight_decay": 0}]).param_groups
    assert [(group["name"], len(group["params"])) for group in groups] == [("default", 3), ("no_decay", 4)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: param_groups(network(), [ParamGroup(match="haed.*")]), r"groups\.0: matches no .*near names: head\."),
        (lambda: param_groups(network(), [LayerDecay(0.5, "block.*")]), r"near names: blocks\."),
        (lambda: param_groups(network(), [ParamGroup(optimizer=SgdConfig())]), "only an OptimizerConfig's init"),
        (lambda: param_groups(network(), "nodecay"), "did you mean no_decay"),
        (lambda: SgdConfig().init(network().parameters(), groups={"match": "*"}), "pass the module"),
        (lambda: SgdConfig().init(network().requires_grad_(False)), "all are frozen"),
        (lambda: SgdConfig().init([{"params": [torch.ones(1)], "lr": 1}, {"params": [torch.ones(1)]}]), "only some"),
        (lambda: LBFGSConfig().init(network(), groups="no_decay"), "cannot have groups"),
        (lambda: ParamGroup(optimizer=LBFGSConfig()), "cannot serve a group"),
        (lambda: ParamGroup(regex="("), "not a regular expression"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


def test_names_ignore_wrappers():
    rules, wrapped = [ParamGroup(match="blocks.0.weight", lr_scale=2)], network()
    wrapped.blocks[0] = checkpoint_wrapper(wrapped.blocks[0])
    expected = by_parameter(param_groups(network(), rules), "lr_scale")
    assert by_parameter(param_groups(torch.compile(wrapped), rules), "lr_scale") == expected


def test_a_shared_parameter_is_held_once_and_known_by_either_name():
    model = network()
    model.head.weight = model.stem.weight
    groups = param_groups(model, [ParamGroup(match="head.weight", lr_scale=2)])
    assert [len(group["params"]) for group in groups] == [1, 5]


def test_a_mixed_optimizer_equals_its_parts():
    mixed, apart = network(), network()
    rule = ParamGroup(match="blocks.*", min_ndim=2, optimizer=MuonConfig())
    one = AdamWConfig().init(mixed, lr=0.01, groups=[rule])
    matrices = [block.weight for block in apart.blocks]
    rest = [param for param in apart.parameters() if not any(param is matrix for matrix in matrices)]
    first, second = MuonConfig().init(matrices, lr=0.01), AdamWConfig().init(rest, lr=0.01)
    for _ in range(3):
        step(mixed, one)
        first.zero_grad()
        step(apart, second)
        first.step()
    torch.testing.assert_close(mixed.state_dict(), apart.state_dict(), rtol=0, atol=0)


def test_regrouping_keeps_each_parameters_moments():
    model = network()
    old = AdamWConfig().init(model, lr=0.01, groups=[ParamGroup(match="blocks.0.*", lr_scale=2)])
    step(model, old)
    new = AdamWConfig().init(model, lr=0.01, groups=[ParamGroup(match="blocks.1.*", lr_scale=2)])  # the same sizes
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    for param in model.parameters():
        torch.testing.assert_close(new.state[param], old.state[param], rtol=0, atol=0)


def test_a_state_without_names_is_refused_unless_it_fits():
    model = network()
    old = torch.optim.AdamW(list(model.parameters())[::-1])
    step(model, old)
    with pytest.raises(ConfigError, match="has the shape"):
        AdamWConfig().init(model).load_state_dict(old.state_dict())
    with pytest.raises(ConfigError, match="cannot be paired"):
        AdamWConfig().init(model, groups="no_decay").load_state_dict(old.state_dict())
