"""`task=plan` needs only lengths and config.json, and plans what training then runs."""

import itertools
import json
import math
import re
import resource
import shutil
import time

import grimp
import pytest
from matplotlib.image import imread

from nemo_like.config.model import ModelConfig
from nemo_like.errors import UserError
from nemo_like.estimate import forecast
from nemo_like.planning.planner import Planner
from nemo_like.tasks import plan
from nemo_like.training.inputs import load_source
from tests.conftest import LENGTHS
from tests.harness import compose, layout


@pytest.fixture
def estimate(model_dir, tmp_path, monkeypatch):
    """Runs the task in this process, without its picture, and returns estimates.json."""
    monkeypatch.setattr(forecast, "draw_timelines", lambda *_: None)
    (tmp_path / "model").mkdir()
    shutil.copy(model_dir / "config.json", tmp_path / "model")

    def estimate(text="", lengths=None):
        (tmp_path / "lengths.txt").write_text(lengths or "\n".join(map(str, LENGTHS)))
        run_dir = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        files = f"model.name={tmp_path / 'model'}", f"plan.lengths={tmp_path / 'lengths.txt'}"
        plan.run(compose("task=plan", *files, f"run_dir={run_dir}", *layout(text)))
        names = "estimates.json", "plan.json"
        return {k: v for name in names for k, v in json.loads((run_dir / name).read_text()).items()}

    return estimate


def samples(rank):
    return [length for microbatch in rank for length in microbatch]


def test_the_plan_is_what_training_runs(train, device):
    settings = *layout("dp=2"), f"device={device}", "data.shuffle=true", "partition.lookahead=2"
    settings += ("trainer.batch_size=10",)
    planned = train(*settings, "task=plan")
    assert "estimates" in planned.output
    assert imread(planned.run_dir / "timeline.png").std() > 0.1
    steps = json.loads((planned.run_dir / "plan.json").read_text())["steps"]
    for step, row in zip(steps, train(*settings).steps, strict=True):
        for number, rank in enumerate(step):
            assert row[f"tokens/dp_rank_{number}"] == sum(samples(rank))
            assert row[f"max_seq_in_batch/dp_rank_{number}"] == max(samples(rank))


@pytest.mark.parametrize("task", ["plan", "preview"])
def test_a_task_without_weights_does_not_import_megatron(task):
    imports = grimp.build_graph("nemo_like", include_external_packages=True, cache_dir=None)
    assert not imports.chain_exists(f"nemo_like.tasks.{task}", "megatron")


def test_a_large_world_from_lengths_alone(estimate):
    found = estimate("dp=64 pp=2 tp=2 cp=2 vpp=2 trainer.batch_size=6 data.shuffle=false")
    assert [len(step) for step in found["steps"]] == [64] * 3
    used = [sorted(n for rank in step for n in samples(rank)) for step in found["steps"]]
    assert used == [sorted(LENGTHS[start : start + 6]) for start in (0, 6, 12)]
    times = {name: one["time_over_ideal"] for name, one in found["partitions"].items()}
    assert len(times) == 3 and times["balanced"] == min(times.values())
    assert len(estimate("trainer.max_steps=9 plan.steps=2")["steps"]) == 2


def test_grpo_plans_whole_groups_at_full_length(estimate):
    found = estimate("algorithm=grpo algorithm.group_size=3 algorithm.max_new_tokens=5", "7\n9")
    assert sorted(samples(found["steps"][0][0])) == [12] * 3 + [14] * 3


def test_the_state_takes_18_bytes_a_parameter_and_shards(estimate, model_dir):
    model = load_source(ModelConfig(str(model_dir)), None, weights=False).architecture
    count = sum(map(math.prod, model.tensor_shapes().values())) / 2**30
    for dp in (1, 4):
        (stage,) = estimate(f"dp={dp}")["memory_gb"]
        state = stage["weights"], stage["gradients"], stage["optimizer"]
        assert state == pytest.approx((2 * count, 4 * count, 12 * count / dp), rel=0.002)
    assert estimate("lora.rank=1")["memory_gb"][0]["gradients"] < 0.2 * stage["gradients"]


def test_decoding_on_a_cpu_counts_a_copy_of_the_weights(estimate):
    grpo = "algorithm=grpo algorithm.group_size=2 algorithm.max_new_tokens=1 precision=fp32"
    (cpu,), (cuda,) = (estimate(f"{grpo} device={x}", "2")["memory_gb"] for x in ("cpu", "cuda"))
    assert cuda["activations"] + cuda["workspace"] < cpu["weights"]
    assert cpu["activations"] + cpu["workspace"] > cpu["weights"]


def test_the_estimate_covers_the_longest_row_beyond_the_planned_steps(estimate):
    options = "data.shuffle=false trainer.batch_size=2 trainer.recompute=false"
    lengths = "8\n" * 8 + "1000\n8"
    (first,), (whole,) = (
        estimate(f"{options} plan.steps={n}", lengths)["memory_gb"] for n in (1, 5)
    )
    assert first["activations"] == pytest.approx(whole["activations"], rel=0.01)


def test_a_cache_that_cannot_be_divided_further_is_counted_and_does_not_fit(estimate, capsys):
    """One completion's keys and values take 320 bytes a token."""
    grpo = "algorithm=grpo algorithm.max_new_tokens=100000 algorithm.kv_cache_gb=0"
    found = estimate(f"{grpo} trainer.recompute=true plan.gpus=1 plan.memory_gb=0.03", "5")
    assert found["memory_gb"][0]["total"] > 100000 * 320 / 2**30 and not found["layouts"]
    assert "This does not fit in 90% of 0.03 GB" in capsys.readouterr().out


def test_a_thousand_gpus_are_ranked_on_a_part_of_the_step_with_progress(
    estimate, monkeypatch, capsys
):
    sizes, plan_step = [], Planner.plan

    def noting_the_size(self, lengths, *args, **options):
        sizes.append(len(lengths))
        assert sizes.count(8192) <= 3, "Each layout plans the whole step."
        return plan_step(self, lengths, *args, **options)

    monkeypatch.setattr(Planner, "plan", noting_the_size)
    monkeypatch.setattr(time, "monotonic", itertools.count(step=10).__next__)  # A slow machine.
    options = "dp=1024 plan.gpus=1024 plan.memory_gb=80 trainer.batch_size=8192 partition.budget=0"
    found = estimate(options, "\n".join(map(str, LENGTHS * 512)))
    assert len(found["steps"][0]) == 1024 and len(found["layouts"]) == 36
    assert "Planned 1 of 36 layouts." in capsys.readouterr().out


def _fill_the_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))


def test_a_full_disk_gives_a_message(train):
    output = train("task=plan", prepare=_fill_the_disk, status=1).output
    assert "Could not write the plan's files" in output and "Traceback" not in output


def test_early_stages_hold_more_activations_unless_they_recompute(estimate):
    even = "pp=4 parallel.stage_layers=[2,1,1,1] packing.max_tokens=8"
    kept, recomputed = (
        [stage["activations"] for stage in estimate(f"{even} {more}", "8\n" * 16)["memory_gb"]]
        for more in ("", "trainer.recompute=true")
    )
    assert [amount / kept[-1] for amount in kept] == pytest.approx([8, 3, 2, 1])
    assert recomputed[0] < kept[0] / 5


def test_layouts_are_ranked_and_fit(estimate, capsys):
    long = "4096\n2048\n512\n512"
    roomy = estimate("packing.max_tokens=4096 plan.gpus=4 plan.memory_gb=80", long)["layouts"]
    assert all(one["tp"] * one["pp"] * one["cp"] * one["dp"] == 4 for one in roomy)
    assert roomy == sorted(roomy, key=lambda one: one["time_over_ideal"])
    assert not any(one["recompute"] for one in roomy)
    limit = min(one["memory_gb"] for one in roomy)
    tight = estimate(f"packing.max_tokens=4096 plan.gpus=4 plan.memory_gb={limit}", long)["layouts"]
    assert tight and all(one["recompute"] and one["memory_gb"] < limit for one in tight)
    assert estimate("plan.gpus=1 plan.memory_gb=0.001", long)["layouts"] == []
    assert "No layout is estimated to fit" in capsys.readouterr().out


def test_a_named_gpu_gives_its_memory_and_the_hours_of_the_run(estimate, capsys):
    found = estimate("dp=2 plan.gpus=2 plan.gpu=a100-40gb trainer.max_steps=7000 plan.steps=2")
    time = found["time"]
    assert time["gpu_hours"] == 2 * time["hours"] == pytest.approx(2 * time["step_s"] * 7000 / 3600)
    output = capsys.readouterr().out
    assert "Time on 2 x A100 40GB" in output and "fit in 90% of 2 x 40 GB" in output
    assert f"7,000 step(s) take about {time['hours']:.3g} hours" in output
    assert "All figures are estimates" in output and "205.9 TFLOP/s" in output
    assert "splits" not in found and "plan.gpu is not set" not in output
    assert "plan.gpu is not set" in estimate()["assumptions"][0]


def test_open_completions_fill_the_context_and_expected_ones_change_only_the_time(estimate):
    grpo = "algorithm=grpo algorithm.group_size=2 algorithm.max_new_tokens=null"
    full, expected = (estimate(f"{grpo} {x}", "7\n90") for x in ("", "plan.completion_tokens=100"))
    assert samples(full["steps"][0][0]) == [1024] * 4
    assert (expected["steps"], expected["memory_gb"]) == (full["steps"], full["memory_gb"])
    assert expected["time"]["generation_s"] < full["time"]["generation_s"] / 4


def test_rl_ranks_layouts_by_the_whole_step_and_its_advice_takes_the_time_that_it_says(
    estimate, capsys
):
    job = "algorithm=grpo trainer.batch_size=16 plan.gpus=4 plan.matmul_tflops=0.1"
    found = estimate(job)
    output = capsys.readouterr().out
    assert "This layout trains on 1 GPU(s), while plan.gpus has 4" in output
    assert "decodes about 128 of its 128 sequences at once" in output
    layouts = found["layouts"]
    assert layouts == sorted(layouts, key=lambda one: one["step_s"])
    assert layouts != sorted(layouts, key=lambda one: one["step_s"] - one["generation_s"])
    splits = found["splits"]
    assert {one["servers"] * one["server_tp"] for one in splits} == {0, 1, 2, 3}
    assert all(one["in_turns"]["gpus"] == 4 for one in splits)
    fastest_s = min(one["overlapped"]["step_s"] for one in splits[1:])
    advice = re.search("The fastest with overlap, at .* s a step: (.*)", output)[1]
    followed = estimate(f"{job} {advice}")["time"]
    assert (followed["step_s"], followed["gpus"]) == (pytest.approx(fastest_s), 4)


def test_a_split_has_the_fastest_server_size_with_overlap_and_also_in_turns(estimate):
    # Training sets the pace. One large server gets its weights sooner, and two decode faster.
    job = "algorithm=grpo algorithm.epochs=200 plan.gpus=3"
    one, two = estimate(job)["splits"][-2:]
    assert (one["servers"], two["servers"]) == (1, 2)
    assert one["overlapped"]["step_s"] < two["overlapped"]["step_s"]
    assert two["in_turns"]["step_s"] < one["in_turns"]["step_s"]


@pytest.mark.parametrize(
    "job",
    [
        "algorithm.kv_cache_gb=1 pp=2 vpp=2 sp=false parallel.stage_layers=[2,1,1,1]",
        "rollout=sglang rollout.max_staleness=2 rollout.program=x rollout.options={a:1}",
    ],
)
def test_advice_undoes_the_settings_that_it_contradicts(estimate, capsys, job):
    job = f"algorithm=grpo plan.gpus=2 {job}"
    estimate(job)
    advised = re.findall("The fastest with .*, at (.*) s a step: (.*)", capsys.readouterr().out)
    assert ["rollout=native" in advice for _, advice in advised] == [True, False]
    for seconds, advice in advised:
        assert estimate(f"{job} {advice}")["time"]["step_s"] == pytest.approx(float(seconds), 0.01)


def test_it_says_what_would_make_the_real_job_slower(estimate, capsys):
    estimate("algorithm=dapo trainer.batch_size=64 plan.gpus=3 plan.node_gpus=2", "7\n9")
    output = capsys.readouterr().out
    assert "only the 2 row(s) that there are" in output and "A step samples once" in output
    assert "Servers are compared only on whole nodes" in output
    estimate("algorithm=grpo trainer.batch_size=2 plan.gpu=a100-40", "7\n9")
    output = capsys.readouterr().out
    assert "row(s) that there are" not in output and "A step samples once" not in output
    assert "Each GPU has 40 GB" in output


def test_overlap_is_not_advised_where_it_is_slower(estimate, capsys):
    native, served = estimate("algorithm=grpo plan.gpus=2 plan.matmul_tflops=0.001")["splits"]
    assert native["in_turns"]["step_s"] < served["overlapped"]["step_s"]
    output = capsys.readouterr().out
    assert "would be no faster" in output and "rollout=sglang" not in output


def test_no_overlap_is_advised_to_an_algorithm_that_refuses_stale_rollouts(estimate, capsys):
    splits = estimate("algorithm=examples/online_dpo.py:OnlineDpo plan.gpus=2")["splits"]
    assert [one["overlapped"] for one in splits] == [None, None]
    assert "with overlap" not in capsys.readouterr().out


def test_a_server_that_cannot_hold_the_model_is_not_advised(estimate, capsys):
    servers = "algorithm=grpo rollout=sglang rollout.options={mem_fraction_static:1e-9}"
    assert [one["servers"] for one in estimate(f"{servers} plan.gpus=2")["splits"]] == [0]
    output = capsys.readouterr().out
    assert "does not fit on a server's GPUs" in output and "No split of these GPUs" in output


@pytest.mark.parametrize(
    ("overrides", "lengths", "message"),
    [
        ("", "5\n\nten\n", "lengths.txt, line 3, is 'ten'"),
        ("", "0", "line 1"),
        ("", "5 6", "line 1"),
        ("", "5 x", "line 1"),
        ("", "\n", "is empty"),
        ("plan.lengths=nowhere.txt", "", "plan.lengths=nowhere.txt cannot be read"),
        ("data.max_length=8", "9", "set data.max_length=null"),
        ("packing.max_tokens=8", "9", "Use packing.max_tokens=9"),
        ("pp=6", "9", "Use a value from 1 to 5"),
        ("plan.gpu=h1000 plan.memory_gb=9", "9", "plan.gpu=h1000 is unknown. Use one of: a10, "),
        ("plan.completion_tokens=5", "9", "algorithm=sft samples none"),
        ("algorithm=grpo plan.completion_tokens=257", "9", "more than the 256 tokens"),
        ("algorithm=grpo algorithm.max_new_tokens=null", "1024", "leaves no room"),
        ("algorithm=grpo rollout=sglang plan.gpus=1", "9", "leaves none of a node's 1 GPU"),
        ("algorithm=grpo rollout=sglang plan.gpus=12", "9", "does not fill nodes"),
        ("algorithm=grpo rollout=sglang rollout.tp=3", "9", "rollout.tp=3 does not divide"),
    ],
)
def test_refusals(estimate, overrides, lengths, message):
    with pytest.raises(UserError, match=message):
        estimate(overrides, lengths)
