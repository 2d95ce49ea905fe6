"""`LayerDecay` on models with several parts. Each refusal's hint is followed."""

import ast
import re
from collections import OrderedDict

import pytest
import torch
import transformers
from torch import nn

from lightning_sched import ConfigError, LayerDecay, param_groups
from lightning_sched.optim.groups.rules import read_groups


def module(**children):
    return nn.Sequential(OrderedDict(children))


def linear():
    return nn.Linear(1, 1, bias=False)


def tower(depth=12):
    return module(embed=linear(), layers=nn.Sequential(*(linear() for _ in range(depth))), norm=linear())


def towers():
    return module(text=tower(), vision=tower(), head=linear())


def scales(model, *rules):
    groups = param_groups(model, rules)
    named = {name: group.get("lr_scale", 1) for group in groups for name in group["parameter_names"]}
    return {name.removesuffix(".weight"): scale for name, scale in named.items()}


def tower_scales(name, decay, depth=12):
    layers = {f"{name}.layers.{index}": decay ** (depth - index) for index in range(depth)}
    return {f"{name}.embed": decay ** (depth + 1), **layers, f"{name}.norm": 1}


def hinted(argument, message):
    """The value that a message gives for an argument."""
    return ast.literal_eval(re.search(rf'{argument}=(".*?"|\[.*?\])', str(message))[1])


def refusal_of(model, *rules):
    with pytest.raises(ConfigError) as caught:
        scales(model, *rules)
    return str(caught.value)


def test_each_tower_has_its_own_stack():
    rules = LayerDecay(0.75, "text.layers.*", within="text"), LayerDecay(0.5, "vision.layers.*", within="vision")
    expected = tower_scales("text", 0.75) | tower_scales("vision", 0.5) | {"head": 1}
    assert scales(towers(), *rules) == scales(towers(), *reversed(rules)) == pytest.approx(expected)


def test_without_within_a_parameter_still_takes_one_rule():
    rules = LayerDecay(0.75, "text.layers.*"), LayerDecay(0.75, "vision.layers.*")
    with pytest.raises(ConfigError, match=r'groups\.1: text\.norm\.weight comes before.*add within="vision"'):
        scales(towers(), *rules)
    found = scales(towers(), rules[0], rules[1].with_within("*"))
    assert (found["text.layers.11"], found["vision.layers.11"]) == (0.75, 0.75)
    assert (found["text.embed"], found["vision.embed"]) == pytest.approx((0.75**13, 0.75**13))


def test_a_rule_that_takes_another_tower_for_its_stem_is_told_what_to_add():
    message = refusal_of(towers(), LayerDecay(0.75, "vision.layers.*"))
    assert "scales it by 0.024. To leave text alone" in message
    followed = scales(towers(), LayerDecay(0.75, "vision.layers.*", hinted("within", message)))
    assert followed == pytest.approx(tower_scales("text", 1) | tower_scales("vision", 0.75) | {"head": 1})
    assert scales(towers(), LayerDecay(0.75, "vision.layers.*", "*"))["text.layers.11"] == pytest.approx(0.75**13)


@pytest.mark.parametrize(
    ("model", "layers", "spared", "stem"),
    [
        (module(head=linear(), backbone=tower(4)), "backbone.layers.*", "head", "backbone.embed"),
        (module(classifier=linear(), embed=linear(), layers=tower(4).layers), "layers.*", "classifier", "embed"),
        (module(pose_head=linear(), backbone=tower(4)), "backbone.layers.*", "pose_head", "backbone.embed"),
        (module(fc_out=linear(), embed=linear(), layers=tower(4).layers), "layers.*", "fc_out", "embed"),
        (module(features=tower(50), text=tower(4)), "text.layers.*", "features.embed", "text.embed"),
        (module(adapter=linear(), backbone=tower(4)), "backbone.layers.*", "adapter", "backbone.embed"),
    ],
)
def test_any_part_that_is_only_declared_before_the_layers_is_refused(model, layers, spared, stem):
    within = hinted("within", refusal_of(model, LayerDecay(0.5, layers)))
    followed = scales(model, LayerDecay(0.5, layers, within))
    assert (followed[spared], followed[stem]) == (1, 0.5**5)


def test_a_frozen_tower_is_no_matter():
    model = towers()
    model.text.requires_grad_(False)
    assert scales(model, LayerDecay(0.5, "vision.layers.*")) == tower_scales("vision", 0.5) | {"head": 1}


def test_all_layers_of_one_rule_are_one_stack_and_two_towers_in_one_pattern_are_refused():
    message = refusal_of(towers(), LayerDecay(0.9, "*.layers.*"))
    assert "joins text.layers and vision.layers into one stack of 24 layers" in message
    assert scales(towers(), LayerDecay(0.9, hinted("layers", message)))["text.layers.11"] == pytest.approx(0.9**13)
    stages = module(stages=nn.Sequential(tower(2), tower(2)))
    assert scales(stages, LayerDecay(0.5, "stages.*.layers.*"))["stages.0.layers.0"] == 0.5**4


def test_a_whole_stack_that_counts_as_one_layer_is_refused():
    model = module(vision=tower())
    layers = hinted("layers", refusal_of(model, LayerDecay(0.5, "vision.layers")))
    assert scales(model, LayerDecay(0.5, layers)) == tower_scales("vision", 0.5)


def test_numbered_towers_are_not_taken_for_stages():
    assert "joins encoder1.layers and encoder2.layers" in refusal_of(
        module(encoder1=tower(), encoder2=tower()), LayerDecay(0.5, "encoder*.layers.*")
    )


@pytest.mark.parametrize("pattern", ["net.blocks.*.*", "net"])
def test_a_pattern_at_the_wrong_depth_is_refused(pattern):
    model = module(net=module(blocks=nn.Sequential(*(module(attention=linear(), mlp=linear()) for _ in range(3)))))
    assert hinted("layers", refusal_of(model, LayerDecay(0.5, pattern))) == "net.blocks.*"


def test_a_patch_embedding_outside_the_encoder_is_its_stem():
    assert (
        scales(module(conv_proj=linear(), encoder=tower(2)), LayerDecay(0.5, "encoder.layers.*"))["conv_proj"] == 1 / 8
    )


def test_two_rules_for_the_same_layers_are_refused():
    message = refusal_of(tower(), LayerDecay(0.5, "layers.*"), LayerDecay(0.9, "layers.*"))
    assert message.startswith("groups.1: an earlier LayerDecay holds layers.0.weight too")


@pytest.mark.parametrize("pattern", ["*.layers.*", "layers.*", "net.*.*.layers.*"])
def test_a_pattern_that_starts_at_the_wrong_depth_gets_one_that_matches(pattern):
    model = module(net=module(vision=tower()))
    with pytest.raises(ConfigError, match="matches no parameter") as caught:
        scales(model, LayerDecay(0.5, pattern))
    if pattern.startswith("net"):
        assert "near names: net.vision.layers." in str(caught.value)
    else:
        assert "* stops at a dot" in str(caught.value)
        assert scales(model, LayerDecay(0.5, hinted("layers", caught.value))) == tower_scales("net.vision", 0.5)


def test_a_within_that_matches_nothing_is_an_error():
    with pytest.raises(ConfigError, match=r"nothing lies within visoin; near names: vision\."):
        scales(towers(), LayerDecay(0.5, "visoin.layers.*", "visoin"))
    with pytest.raises(ConfigError, match=r'vision.layers.0 does not lie within layers.*write within="vision"'):
        scales(towers(), LayerDecay(0.5, "vision.layers.*", "layers"))


@pytest.mark.parametrize("within", ["vision", "vision.*", "vis*", ["vision.embed", "vision.layers"]])
def test_within_is_a_glob_or_a_list_and_is_read_from_a_file(within):
    LayerDecay(0.5, "*.layers.*", within).save("rule.yaml")
    (rule,) = read_groups([{"decay": 0.5, "layers": "*.layers.*", "within": within}])
    assert rule == LayerDecay.load("rule.yaml")
    assert scales(towers(), rule) == tower_scales("text", 1) | tower_scales("vision", 0.5) | {"head": 1}


SMALL = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("kind", "head", "layers"),
    [
        ("bert", "ForSequenceClassification", "bert.encoder.layer.*"),
        ("llama", "ForCausalLM", "model.layers.*"),
        ("gpt2", "ForCausalLM", "transformer.h.*"),
        ("roberta", "ForMaskedLM", "roberta.encoder.layer.*"),
        ("deberta-v2", "ForSequenceClassification", "deberta.encoder.layer.*"),
        ("electra", "ForSequenceClassification", "electra.encoder.layer.*"),
        ("gpt_neox", "ForCausalLM", "gpt_neox.layers.*"),
        ("mixtral", "ForCausalLM", "model.layers.*"),
    ],
)
def test_a_usual_transformer_is_not_refused(kind, head, layers):
    config = transformers.AutoConfig.for_model(kind, **SMALL)
    with torch.device("meta"):
        found = scales(getattr(transformers, f"AutoModel{head}").from_config(config), LayerDecay(0.5, layers))
    assert sorted(set(found.values())) == [0.5**depth for depth in (5, 4, 3, 2, 1, 0)]


def test_clip_is_refused_and_then_right():
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=SMALL, vision_config=SMALL))
    within = hinted("within", refusal_of(model, LayerDecay(0.5, "vision_model.encoder.layers.*")))
    found = scales(model, LayerDecay(0.5, "vision_model.encoder.layers.*", within))
    assert {name.partition(".")[0] for name, scale in found.items() if scale != 1} == {"vision_model"}


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        (
            "blocks.*",
            "vit_tiny_patch16_224 vit_small_r26_s32_224 deit_tiny_distilled_patch16_224 beit_base_patch16_224",
        ),
        ("blocks.*", "eva02_tiny_patch14_224 mixer_b16_224 cait_xxs24_224 xcit_nano_12_p16_224 efficientnet_b0"),
        ("stages.*.blocks.*", "convnext_tiny maxvit_tiny_tf_224 poolformer_s12 resnetv2_50 pvt_v2_b0 davit_tiny"),
        ("layers.*.blocks.*", "swin_tiny_patch4_window7_224"),
        ("layer*.*", "resnet50"),
        ("features.denseblock*", "densenet121"),
    ],
)
def test_timms_models_are_not_refused(layers, names):
    timm = pytest.importorskip("timm")
    for name in names.split():
        found = scales(module(model=timm.create_model(name), head=linear()), LayerDecay(0.9, f"model.{layers}"))
        assert (found["head"], min(found.values())) == (1, next(iter(found.values()))), name


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (LayerDecay(0.5, ["text.layers.*", "vision.blocks.*"]), r"vision\.blocks\.\* matches no parameter"),
        (LayerDecay(0.5, "text.layers.*", within=["text.embeds", "text.layers"]), r"text\.embeds matches no parameter"),
        ({"exclude": "norm.*", "lr_scale": 0.5}, r'exclude: .*write "\*\.norm\.\*"'),
    ],
)
def test_a_pattern_without_effect_is_refused(rule, message):
    with pytest.raises(ConfigError, match=message):
        scales(towers(), rule)


def test_a_rule_may_exclude_what_the_model_lacks():
    assert set(scales(tower(), {"exclude": ["*.bias", "head.*"], "lr_scale": 0.5}).values()) == {0.5}
    assert scales(towers(), {"match": "head.*", "exclude": "norm.*", "lr_scale": 0.5})["head"] == 0.5
