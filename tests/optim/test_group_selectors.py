"""Groups by module type, a group's own peak, and the preset `"muon"`."""

import peft
import pytest
import torch
import transformers
from torch import nn

import lightning_sched as ls
from lightning_sched import ConfigError, ParamGroup, param_groups

from support.harness import Probe, close, cosine, fit, messages
from support.loops import Weights, loop

SIZES = {"vocab_size": 32, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
ADAMW = ls.AdamWConfig(weight_decay=0.1)


def llama(**more):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **more))


def selected(model, **rule):
    (group,) = (each for each in param_groups(model, [ParamGroup(lr_scale=2, **rule)]) if "lr_scale" in each)
    return group["parameter_names"]


def with_muon(model, *rules):
    groups = ADAMW.init(model, groups=["muon", *rules]).param_groups
    return [name for group in groups if group["rule"] == "muon" for name in group["parameter_names"]]


@pytest.mark.parametrize(
    "kind", [nn.LayerNorm, "LayerNorm", "torch.nn.LayerNorm", "nn.LayerNorm", [nn.LayerNorm, "GroupNorm"]]
)
def test_a_type_is_a_class_a_name_or_a_list(kind):
    model = torch.compile(nn.Sequential(nn.Linear(2, 2), type("Mine", (nn.LayerNorm,), {})(2)))
    assert selected(model, module_type=kind) == ["1.weight", "1.bias"]
    assert selected(model, exclude_module_type=kind, min_ndim=2) == ["0.weight"]


def test_a_rule_with_a_class_is_saved():
    rule = ParamGroup(module_type=[nn.Embedding, "LlamaRMSNorm"], weight_decay=0)
    rule.save("rule.yaml")
    assert ParamGroup.load("rule.yaml") == rule


def test_a_shared_parameter_has_the_types_of_all_its_holders():
    model = llama(tie_word_embeddings=True)
    assert selected(model, module_type="Embedding") == ["model.embed_tokens.weight"]
    assert "model.embed_tokens.weight" in selected(model, module_type="Linear")
    assert "model.embed_tokens.weight" not in selected(model, exclude_module_type="Linear")


def test_a_parametrized_weight_is_its_layers():
    model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2, bias=False)), nn.LayerNorm(2))
    assert selected(model, module_type=nn.Linear) == ["0.parametrizations.weight.original"]


@pytest.mark.parametrize(
    ("rule", "error"),
    [
        ({"module_type": "LayerNorm"}, "groups.0.module_type: the model has no LayerNorm .* LlamaRMSNorm"),
        ({"module_type": ["Linear", "Embeding"]}, "did you mean Embedding"),
        ({"module_type": ["Linear", "torch.nn.Embeding"]}, "did you mean Embedding"),
        ({"module_type": ["Linear", "RMSNorm"]}, "LlamaRMSNorm"),
        ({"exclude_module_type": nn.Conv2d}, "exclude_module_type: the model has no"),
        ({"module_type": "LlamaMLP"}, "use match="),
        ({"module_type": 3}, "module_type.0: "),
        ({"lr": 0.1, "lr_scale": 2}, "keep one of them"),
        ({"lr": -1}, "lr: "),
    ],
)
def test_a_bad_rule_is_named(rule, error):
    with pytest.raises(ConfigError, match=error):
        param_groups(llama(), [rule])


def test_types_need_the_module():
    with pytest.raises(ConfigError, match="pass the module"):
        ADAMW.init(llama().named_parameters(), groups=[{"module_type": "Linear", "lr_scale": 2}])


def with_a_peak(peak=0.5):
    return Probe(lambda module: ls.SgdConfig().init(module, groups=[{"match": "v", "lr": peak}]), ("w", "v"))


@pytest.mark.parametrize("main", [0.1, 0.9])
def test_a_group_peaks_at_its_own_rate_on_the_main_shape(main):
    shape = [0.5, 1, *cosine(1, 4)]
    moves = fit(ls.Warmup(ls.Cosine(main), 2), with_a_peak(), max_steps=6).moves
    assert moves == {"w": close([main * each for each in shape]), "v": close([0.5 * each for each in shape])}


def test_its_peak_holds_through_a_resume_with_another_main_rate(caplog):
    fit(ls.Cosine(0.1), with_a_peak(), max_steps=6, save=True)
    assert fit(ls.Cosine(0.2), with_a_peak(), max_steps=6, ckpt=2).moves["v"] == close(cosine(0.5, 6, 2))
    assert fit(ls.Cosine(0.1), with_a_peak(0.3), max_steps=6, ckpt=2).moves["v"] == close(cosine(0.3, 6, 2))
    assert "group v: lr: 0.5 -> 0.3" in messages(caplog)[-1]


@pytest.mark.parametrize("relative", [False, True])
def test_factors_and_edits_multiply_its_peak(relative):
    model = Weights("wv")
    optimizer = torch.optim.SGD(param_groups(model, [{"match": "v", "lr": 0.5}, {"lr_scale": 0.5}]), lr=4.0)
    scheduler = ls.Scheduler(optimizer, ls.Linear(0.1, 0), total_steps=4, relative=relative)
    scheduler.scale(0.1)
    assert loop(model, optimizer, scheduler, 2)["v"] == close([0.025, 0.025 * 0.75])


def test_a_frozen_parameter_joins_at_its_peak():
    model = Weights("wv")
    model.v.requires_grad_(False)
    optimizer = ls.SgdConfig().init(model, groups=[{"match": "v", "lr": 0.5}])
    scheduler = ls.Scheduler(optimizer, ls.Cosine(0.1), total_steps=4)
    loop(model, optimizer, scheduler, 2)
    model.v.requires_grad_()
    assert loop(model, optimizer, scheduler, 2)["v"] == close(cosine(0.5, 4, 2))


@pytest.mark.parametrize("is_tied", [False, True])
def test_muon_gets_the_hidden_matrices_with_the_main_decay(is_tied):
    model = llama(tie_word_embeddings=is_tied)
    assert with_muon(model) == [name for name, _ in model.named_parameters() if "_proj" in name]
    (group,) = (each for each in ADAMW.init(model, groups=["muon", "no_decay"]).param_groups if each["name"] == "muon")
    assert (group["weight_decay"], group["adjust_lr_fn"]) == (0.1, "MatchRmsAdamW")


def test_muon_on_other_models_of_transformers():
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2))
    assert [name.split(".")[-2] for name in with_muon(gpt2)] == ["c_attn", "c_proj", "c_fc", "c_proj"]
    bert = transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))
    assert with_muon(bert) == [name for name, p in bert.named_parameters() if p.ndim == 2][3:-1]


def test_muon_with_lora_leaves_the_adapters_of_the_output_and_the_embedding():
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head", "embed_tokens"])
    names = with_muon(peft.get_peft_model(llama(), config))
    assert [name.partition("self_attn.")[2] for name in names] == [f"q_proj.lora_{x}.default.weight" for x in "AB"]


@pytest.mark.parametrize("name", ["test_vit", "test_convnext", "deit_tiny_distilled_patch16_224"])
def test_muon_on_timm(name):
    model = pytest.importorskip("timm").create_model(name)
    assert with_muon(model) == [n for n, p in model.named_parameters() if p.ndim == 2 and not n.startswith("head")]


def test_muon_asks_if_it_cannot_tell_the_output():
    model = nn.ModuleDict({"b": nn.Linear(2, 2), "a": nn.Linear(2, 2)})
    with pytest.raises(ConfigError, match="cannot tell which layer is the model's output"):
        with_muon(model)
    assert with_muon(model, ParamGroup(match="b.*", optimizer=ADAMW)) == ["a.weight"]
    assert with_muon(nn.Sequential(*model.values())) == ["0.weight"]


def test_muon_asks_if_an_unknown_layer_follows_a_known_output():
    for model in (
        nn.ModuleDict({"fc": nn.Linear(2, 2), "fc2": nn.Linear(2, 2)}),
        nn.ModuleDict({"lm": llama(), "value": nn.Linear(8, 1)}),
    ):
        with pytest.raises(ConfigError, match=r"its last matrix is (fc2|value)\.weight"):
            with_muon(model, ParamGroup(max_ndim=1, optimizer=ls.LionConfig()))
    student = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    assert with_muon(nn.ModuleDict({"student": student, "teacher": llama().requires_grad_(False)})) == [
        "student.0.weight"
    ]


def test_a_groups_peak_needs_that_of_the_schedule():
    with pytest.raises(ConfigError, match="holds a function, whose peak is unknown"):
        fit(lambda t: 0.1, with_a_peak(), max_steps=2)
    with pytest.warns(ls.ScheduleWarning, match="whole run is warmup"):
        assert fit(ls.Warmup(0.1, 100), with_a_peak(), max_steps=2).moves["v"] == close([0.005, 0.01])
