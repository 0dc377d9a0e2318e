"""What the command line and users' config files mean. Nothing here starts a job."""

from dataclasses import replace
from functools import partial

import pytest

from nemo_like import cli
from tests.command_line import configs_of, refusal_of


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: configs_of(*arguments)[0]


@pytest.fixture
def refusal(run, capsys):
    return partial(refusal_of, capsys)


@pytest.fixture
def own(tmp_path):
    """Write a file of the user's, and return the options that make it known."""

    def own(text, name="experiment/mine.yaml", encoding="utf-8"):
        path = tmp_path / "my" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return ["--config-dir", "my"]

    return own


@pytest.mark.parametrize(
    ("arguments", "given"),
    [
        ("", ""),
        ("seed=0 model=tiny", "seed model.name"),
        ("algorithm=dapo", "algorithm.name"),
        ("data={train:{path:a.csv},columns:{text:t}}", "data.train data.columns.text"),
        ("experiment=demo", "parallel.dp data.train data.validation trainer.batch_size optim.lr"),
    ],
)
def test_the_keys_that_the_user_set(run, arguments, given):
    assert run(*arguments.split()).given == set(given.split())


def test_a_users_own_preset_counts_as_set(run, own):
    options = own("defaults: [dapo]\ngroup_size: 4\n", "algorithm/mine.yaml")
    assert run(*options, "algorithm=mine").given == {"algorithm.name", "algorithm.group_size"}


@pytest.mark.parametrize(
    ("arguments", "has_demo_rows"),
    [
        ("", True),
        ("model=tiny", True),
        ("model.name=a/b data=demo", True),
        ("model.name=a/b", False),
        ("model=tiny model.name=a/b", False),
        ("experiment=qwen3_8b_sft_32k", False),
    ],
)
def test_the_demo_rows_are_the_default_only_for_the_presets(run, arguments, has_demo_rows):
    train = run(*arguments.split()).data.train
    assert train.endswith("demo_train.jsonl") if has_demo_rows else train is None


def test_a_recipe_limits_the_length_only_to_bound_its_completions(run):
    for path in cli.CONF.glob("experiment/*.yaml"):
        limit = 16384 if "grpo_16k" in path.stem else None
        assert run(f"experiment={path.stem}").data.max_length == limit


LATEX = r"\boxed{a \neq b \times \nabla \text{c} \nu \rho \ne 1 \not\in} \\ x\\y"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (r"\nThink.", "\nThink."),
        (r"a\n\n1.\tB\n", "a\n\n1.\tB\n"),
        (r"\n" + LATEX, "\n" + LATEX),
        (r"\x0athink \\nabc \\boxed", "\nthink \\nabc \\boxed"),
    ],
)
def test_backslashes_in_prompt_text(run, own, typed, meant):
    def texts(config):
        data = config.data
        return [
            data.prompt_suffix,
            data.system_prompt,
            data.template_args["a"],
            *config.algorithm.stop,
        ]

    arguments = [f'data.prompt_suffix="{typed}"', f"data.system_prompt='{typed}'"]
    arguments += [f'data.template_args={{a:"{typed}"}}', f'algorithm.stop=["{typed}"]']
    assert texts(run("algorithm=grpo", *arguments)) == [meant] * 4
    options = own(
        f"# @package _global_\ndata:\n  prompt_suffix: &text {typed}\n  system_prompt: *text\n"
        f"  template_args: {{a: '{typed}'}}\nalgorithm:\n  stop: ['{typed}']\n"
    )
    job = run(*options, "-m", "algorithm=grpo", "experiment=mine", arguments[1])
    assert texts(job) == [meant] * 4


def test_a_prompt_format_has_the_same_backslashes(run):
    config = run(r'data.prompt_format="\${x}\n\n{prompt}\n\boxed{}"')
    assert config.data.prompt_format == "${x}\n\n{prompt}\n\\boxed{}"


def test_regexes_and_yamls_own_escapes_are_left_alone(run, own):
    options = own(
        '# @package _global_\ndata:\n  prompt_suffix: "\\nthink \\\\n"\n'
        "  system_prompt: |\n    print('\\n')\n"
    )
    regex = [r"algorithm.format_regex='\nabc'", "algorithm.rewards=[format]"]
    config = run(*options, "experiment=mine", "algorithm=grpo", *regex)
    assert config.data.prompt_suffix == "\nthink \\n"
    assert config.data.system_prompt == "print('\\n')\n"
    assert config.algorithm.format_regex == r"\nabc"


def test_an_ambiguous_backslash_is_refused_with_both_spellings(refusal):
    message = refusal(r'data.prompt_suffix="\nanswer:"')
    assert "data.prompt_suffix" in message and r"\x0aanswer" in message and r"\\nanswer" in message


@pytest.mark.parametrize("word", ["boxed", "neq", "times", "frac"])
def test_latex_that_double_quotes_would_mangle_is_refused(refusal, own, word):
    options = own(f'# @package _global_\ndata:\n  prompt_suffix: "Use \\{word} here"\n')
    message = refusal(*options, "experiment=mine")
    assert "mine.yaml, line 3" in message and f"\\\\{word}" in message


@pytest.mark.parametrize(
    ("name", "text", "choice"),
    [
        ("experiment/demo.yaml", "# @package _global_\noptim:\n  eps: 0.5\n", "experiment=demo"),
        ("experiment/demo.yaml", "defaults: [demo]\noptim:\n  eps: 0.5\n", "experiment=demo"),
        ("optim/adamw.yaml", "eps: 0.5\n", "seed=1"),
        ("config.yaml", "defaults:\n  - model: tiny\noptim:\n  eps: 0.5\n", "parallel=tp2"),
        ("config.yaml", "defaults: [config, _self_]\noptim:\n  eps: 0.5\n", "parallel=tp2"),
    ],
)
def test_a_users_file_wins_over_a_built_in(run, own, capsys, tmp_path, name, text, choice):
    config = run(*own(text, name), choice)
    assert config.optim.eps == 0.5 and "optim.eps" in config.given
    assert f"{name} in place of the built-in" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["my"]


@pytest.mark.parametrize(
    ("start", "encoding", "name"),
    [
        ("# @package _global_\r\n", "utf-8-sig", "mine.yaml"),
        ("# @package _global_\n", "utf-16", "mine.yaml"),
        ("# Mine\n# @package _global_\n", "utf-8", "mine.yml"),
        ("", "utf-8", "mine.yaml"),
    ],
)
def test_yaml_as_people_save_it(run, own, start, encoding, name):
    text = f"{start}defaults:\n  - override /model: tiny\nseed: 7\n"
    config = run(*own(text, f"experiment/{name}", encoding), "experiment=mine")
    assert (config.seed, config.model.name) == (7, "tiny")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n\tlr: 1\n", "line 2: found character '\\t'"),
        ("seed: 1\noptim: {}\nseed: 2\n", "line 3: found duplicate key seed"),
        ("seed: 1\n# é\n", "line 2: this is not UTF-8"),
        ("seed: 1\x1b\n", "line 1 holds a control character"),
        ("- seed\n", "must hold lines of `key: value`"),
    ],
)
def test_broken_yaml_is_refused_with_its_line(refusal, own, text, message):
    shown = refusal(*own(text, encoding="latin-1"), "experiment=mine")
    assert "mine.yaml" in shown and message in shown


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("données.csv", "données.csv"),
        ("~/a=1 (it's new).csv", "~/a=1 (it's new).csv"),
        ("[données.csv, 数据.jsonl]", ["données.csv", "数据.jsonl"]),
        ("{path:données.csv, split: été}", {"path": "données.csv", "split": "été"}),
    ],
)
def test_names_need_no_quotes(run, typed, meant):
    assert run(f"data.train={typed}").data.train == meant


def test_what_cannot_be_parsed_gets_a_hint(refusal):
    assert "put text in quotes" in refusal("data.train=[a.csv")


def test_escape_codes_do_not_reach_the_terminal(refusal):
    message = refusal("optim.schedule='\x1b]0;title\x07\x9b2J'")
    assert r"\x1b]0;title\x07\x9b2J" in message


def test_hydras_run_dir_is_the_default_of_ours(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert run().run_dir is None
    assert run("hydra.run.dir=runs/${seed}", "seed=3").run_dir == str(tmp_path / "runs/3")
    assert run("hydra.run.dir=~/run").run_dir == str(tmp_path / "home/run")
    assert run("hydra.run.dir=theirs", "run_dir=ours").run_dir == "ours"


def test_the_keys_that_the_user_set_are_no_setting(run, refusal):
    assert replace(run("seed=1"), task="plan").given == {"seed"}
    assert "given is not a setting" in refusal("+given=[seed]")


@pytest.mark.parametrize(
    ("arguments", "digest"),
    [
        ("", "a1b94c6f08"),
        ("experiment=demo device=cpu", "1b71feba5c"),
        ("algorithm=dapo model=tiny", "42f2007c87"),
        ("algorithm=grpo lora.rank=8 algorithm.rewards=[math]", "fa55c577eb"),
        ("lora.rank=4 model.name=a/b data.train=x.jsonl optim.lr=2e-5", "6e719c0025"),
    ],
)
def test_a_job_keeps_the_folder_that_earlier_releases_gave_it(run, monkeypatch, arguments, digest):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert run(*arguments.split()).run_dir == f"outputs/slurm-7-{digest}"
