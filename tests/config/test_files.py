import json
import re
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lightning_sched as ls
from lightning_sched import ConfigError, Cosine, LrSchedulerConfig

from support import strategies
from support.harness import BURN

CLEAN = Cosine(0.001, 10)
JSON = '{\n  "Cosine": {\n    "initial_lr": 0.001,\n    "num_iters": 10\n  }\n}\n'
YAML = "type: cosine\ninitial_lr: 0.001\nnum_iters: 10\n"


def load(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return LrSchedulerConfig.load(name)


@pytest.mark.parametrize(
    ("name", "cls"),
    [("warmup_cosine", LrSchedulerConfig), ("rmsprop", ls.RmsPropConfig), ("groups", ls.ModuleLrSchedulerConfig)],
)
def test_burns_files_load_and_save_back(name, cls):
    path = BURN / "saved" / f"{name}.json"
    cls.load(path).save("copy.json")
    assert json.loads(Path("copy.json").read_text()) == json.loads(path.read_text())
    assert cls.load_binary(path.read_bytes()) == cls.load(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", "\ufeff" + JSON),
        ("a.json", JSON.replace("\n", "\r\n")),
        ("a.json", JSON.replace("  ", "\t")),
        ("a.JSON", JSON.replace("0.001", '"1e-3"').replace("Cosine", "COSINE")),
        ("a.yml", "\ufeff" + YAML.replace("\n", "\r\n")),
        ("a.YAML", YAML.replace("0.001", "1e-3")),
        ("a.yaml", YAML.replace("10", "010")),
        ("a.yaml", YAML.replace("0.001", "'0.001'").replace("cosine", "Cosine")),
        ("a.yaml", JSON),
        ("a.yaml", "<<: {type: cosine, num_iters: 3}\ninitial_lr: 0.001\nnum_iters: 10"),
    ],
)
def test_files_as_people_save_them(name, content):
    assert load(name, content) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '{"Constant": 1, "Constant": 2}', "duplicate key 'Constant'"),
        ("a.yaml", YAML + "initial_lr: 1", "duplicate key 'initial_lr'"),
        ("a.json", JSON.replace("0.001", "0,001"), "not a comma"),
        ("a.yaml", YAML.replace("0.001", "0,001"), "not a comma"),
        ("a.yaml", "{type: constant, lr: 0,001}", "not a comma"),
        ("a.yaml", YAML.replace("10", "1:30"), "expected a duration"),
        ("a.json", JSON.encode("utf-16"), "UTF-8"),
        ("a.json", JSON.encode("utf-16-le"), "UTF-8"),
        ("a.yaml", ("# café\n" + YAML).encode("latin-1"), "UTF-8"),
        ("a.json", " \n", "is empty"),
        ("a.yaml", "# nothing\n", "is empty"),
        ("a.toml", YAML, "must end in"),
        ("a.json", (BURN / "saved" / "rmsprop.json").read_text(), "optimizer settings"),
        ("a.yaml", "type: constant\nlr: ${oc.env:HOME}", "got '${oc.env:HOME}'"),
        ("a.yaml", "!!python/object/apply:os.mkdir [ran]", "not valid YAML"),
        ("a.yaml", "!!bool maybe", "not valid YAML"),
        ("a.json", "1" * 5000, "too many digits"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_cause(name, content, cause):
    with pytest.raises(ConfigError, match=f"^{name}: .*{re.escape(cause)}"):
        load(name, content)
    assert not Path("ran").exists()


def test_a_missing_file_is_named():
    with pytest.raises(ConfigError, match=r"gone\.json: cannot be read: No such file"):
        LrSchedulerConfig.load("gone.json")


def alias_bomb(use):
    levels = (f"a{i}: &a{i} {use(', '.join([f'*a{i - 1}'] * 9))}" for i in range(1, 30))
    return "\n".join(["a0: &a0 {k: 1}", *levels])


@pytest.mark.parametrize(
    ("name", "make", "limit"),
    [
        ("a.json", lambda: " " * 3_000_000 + "1", "2 MiB"),
        ("a.json", lambda: "[" * 101 + "]" * 101, "100 levels"),
        ("a.json", lambda: "[" * 500_000, "100 levels"),
        ("a.yaml", lambda: "[" * 101 + "]" * 101, "100 levels"),
        ("a.yaml", lambda: "[" * 500_000, "100 levels|nesting depth"),
        ("a.json", lambda: str([1] * 100_001), "100,000 values"),
        ("a.yaml", lambda: str([1] * 100_001), "100,000 values"),
        ("a.yaml", lambda: alias_bomb("[{}]".format), "100,000 values"),
        ("a.yaml", lambda: alias_bomb("{{<<: [{}]}}".format), "100,000 values"),
        ("a.yaml", lambda: "&a {type: repeat, period: 1, scheduler: *a}", "100,000 values"),
    ],
)
def test_input_past_a_limit_is_refused_in_little_memory(name, make, limit):
    Path(name).write_text(make())
    tracemalloc.start()
    with pytest.raises(ConfigError, match=limit):
        LrSchedulerConfig.load(name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6


@pytest.mark.parametrize("name", ["a.json", "a.yaml"])
def test_input_within_the_limits_works(name):
    wide = ls.Piecewise(range(10_000), [1 / (i + 3) for i in range(10_000)])
    deep = ls.Constant(1)
    for _ in range(49 if name == "a.json" else 99):
        deep = ls.Repeat(deep, 5)
    for config in (wide, deep):
        config.save(name)
        assert LrSchedulerConfig.load(name).init().at(0) == config.init().at(0)


def test_a_failed_save_leaves_the_old_file(monkeypatch):
    CLEAN.save("a.json")
    with pytest.raises(ConfigError, match=r"schedule\.scheduler: a callable cannot be saved"):
        ls.Warmup(lambda t: 1.0, 5).save("a.json")

    def fill_disk(path, data):
        path.write_text("{")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_disk)
    with pytest.raises(OSError, match=r"No space left.*a\.json"):
        ls.Constant(1).save("a.json")
    assert LrSchedulerConfig.load("a.json") == CLEAN
    assert [path.name for path in Path().iterdir()] == ["a.json"]


@given(strategies.schedules | strategies.optimizers | strategies.others, st.sampled_from(["a.json", "a.yaml"]))
@settings(max_examples=300)
def test_any_config_survives_save_and_load(config, name):
    config.save(name)
    assert type(config).load(name) == config


UNIONS = [LrSchedulerConfig, ls.OptimizerConfig, ls.ModuleLrSchedulerConfig, ls.ParamGroup, ls.MuonConfig]
WORDS = (
    "type Cosine Sequential warmup repeat piecewise sgd muon initial_lr num_iters schedulers scheduler milestones lrs "
    "period momentum gradient_clipping Norm base scheduler_groups group matcher Path Regex match regex 10% -1ep 1e999%"
)
words = st.sampled_from(WORDS.split()) | st.text(max_size=3)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=4),
)


def gives_a_config_or_a_config_error(cls, value):
    try:
        return isinstance(cls.load_binary(json.dumps(value).encode()), cls)
    except ConfigError:
        return True


@given(st.sampled_from(UNIONS), json_values)
@settings(max_examples=300)
def test_any_json_gives_a_config_or_a_config_error(cls, value):
    assert gives_a_config_or_a_config_error(cls, value)


@given(strategies.schedules | strategies.optimizers | strategies.others, json_values, st.randoms())
@settings(max_examples=300)
def test_any_damage_to_a_config_gives_a_config_or_a_config_error(config, junk, random):
    data = node = json.loads(str(config))
    while True:
        key = random.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (node[key] and isinstance(node[key], dict | list)) or random.random() < 0.2:
            break
        node = node[key]
    node[key] = junk
    assert gives_a_config_or_a_config_error(type(config), data)
