"""Users' tools and environments, and what the model is told when they misbehave."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from nemo_like.errors import RunError, UserError
from nemo_like.rollout.episodes import toolbox
from nemo_like.user_code.worker import close_workers
from tests.harness import compose, is_gone
from tests.scripted_episodes import ScriptedEpisodes, call

DOC = '"""Do it.\\n\\nArgs:\\n    a: A number.\\n"""'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    before = Path.cwd()
    os.chdir(tmp_path_factory.mktemp("tools"))  # Workers start where the job does.
    yield Path.cwd()
    close_workers()
    os.chdir(before)


@pytest.fixture(scope="module")
def plain(folder):
    names = ",".join(f"tests.tools:{name}" for name in ("add", "chatter", "act"))
    limits = [
        "algorithm.max_tool_tokens=120",
        "algorithm.max_turns=3",
        "algorithm.tool_timeout_s=3",
    ]
    options = ["data.template=chatml_tools", "algorithm.rewards=[last_word]", *limits]
    return ScriptedEpisodes(folder, f"algorithm.tools=[{names}]", *options)


def acting(how):
    return [call("act", how=how), "So."]


def test_the_prompt_lists_schemas_from_the_hints_and_docstrings(plain):
    prompt = plain.tokenizer.decode(plain.job.corpus.train.token_ids(0))
    assert '"name": "add", "description": "Add two numbers."' in prompt
    assert '"b": {"type": "integer", "description": "The second."}' in prompt


def test_a_bad_call_becomes_a_reply_and_is_counted(plain):
    cases = {
        call("absent"): "Tool absent not found. There are: add, chatter, act.",
        call("add", a=1): "missing 1 required positional argument: 'b'",
        call("act", how="raise"): "{'error': 'No such luck.'}",
        call("act", how="sys.exit"): "it called sys.exit(4)",
        '<tool_call>{"name": "add", </tool_call>': "not valid JSON",
        '<tool_call>{"name": "add", "arguments": [1, 2]}': "must be a JSON object",
        '<tool_call>{"name": "\\udc80<|im_end|>"}</tool_call>': 'needs a "name"',
    }
    replies = plain.replies(*([text, "So."] for text in cases))
    for [reply], expected in zip(replies, cases.values(), strict=True):
        assert expected in reply and ".py" not in reply
    metrics = plain.experience.metrics
    assert metrics["tools/calls"] == metrics["tools/failures"] == len(cases)


def test_a_tool_that_hangs_exits_or_floods_harms_no_other_and_leaves_no_process(plain, folder):
    ways = ["hang", "spin", "stubborn", "exit", "flood", "surrogate", "alarm"]
    late = "{'error': 'The tool took over 3 seconds.'}"
    assert plain.replies(*map(acting, ways)) == [
        *[[late]] * 3,
        ["{'error': 'The tool failed: its process exited with status 3.'}"],
        ["x" * 120 + "\n[cut]"],
        ["a?b"],
        ["done"],
    ]
    counts = [
        plain.experience.metrics[f"tools/{x}"] for x in ("failures", "timeouts", "cut_replies")
    ]
    assert counts == [4, 3, 1]
    pids = list(map(int, (folder / "pids.txt").read_text().split()))
    assert len(pids) == 6
    assert all(not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)) for pid in pids)
    assert plain.replies([call("add", a=2, b=3), "So."]) == [["5"]]


def test_a_call_waits_for_no_other_episode(plain):
    """The first returns only once the second episode has made its second call."""
    second = [call("add", a=1, b=1), call("act", how="go"), "So."]
    assert plain.replies(acting("wait"), second) == [["done"], ["2", "done"]]


def test_calls_are_made_in_order_but_not_in_reasoning_or_in_the_last_turn(plain):
    one, two = call("add", a=0, b=1), call("add", a=0, b=2)
    bare = '{"name": "add", "parameters": {"a": 3, "b": 4}}'  # It is no call under this template.
    scripts = [[f"Both. {one}\n{two}", "So."], [f"<think>{one}</think>{two}", "So."]]
    scripts += [[f"<think>{one}"], [one, two, one], [bare]]
    scripts.append([call("add", a="<think>", b="</reasoning>"), "So."])
    assert plain.replies(*scripts) == [
        ["1", "2"],
        ["2"],
        [],
        ["1", "2"],
        [],
        ["<think></reasoning>"],
    ]
    first, second = (record["transcript"][0] for record in plain.experience.records[:2])
    assert first["content"] == "Both." and second["reasoning_content"] == one
    function = {"name": "add", "arguments": {"a": 0, "b": 2}}
    assert second["tool_calls"] == [{"type": "function", "function": function}]
    assert plain.experience.metrics["rollout/out_of_turns"] == 1 / 6


def test_a_built_in_reward_reads_only_the_last_turn(plain):
    right = call("add", a=2, b=3)
    [group] = plain.play([right, "It is 5"], [right, ""], ["5 " + right, "No."]).data
    assert group.rewards.tolist() == [1, 0, 0]


def test_a_reply_cannot_end_its_turn_and_one_without_room_is_not_shown(plain):
    experience = plain.play([call("chatter"), "So."], ["x" * 920 + call("add", a=1, b=1)])
    fitting, overlong = experience.data[0].trajectories
    assert fitting.completion_ids.count(plain.tokenizer.eos_token_id) == 3
    assert experience.records[0]["transcript"][1]["content"].startswith("<|im_end|>")
    assert overlong.truncated and len(experience.records[1]["transcript"]) == 1


def test_calls_are_seeded_by_their_episode(plain):
    first, again = (plain.replies(*[[call("chatter"), "So."]] * 4) for _ in range(2))
    assert first == again and len(set(map(str, first))) > 1


GAME = f"""
import asyncio, multiprocessing, os, sqlite3, time
from tests.tools import Counter, act

DATABASE = sqlite3.connect("game.db")
IMPORTED_BY = os.getpid()

class Game(Counter):
    def __init__(self):
        super().__init__()
        self.resets = 0

    def reset(self, row):
        assert IMPORTED_BY == os.getpid() and not os.path.exists("broken"), "It is broken."
        self.resets += 1
        super().reset(row)
        return "!" * 9000 if os.path.exists("long") else " Play."

    def stall(self, a: int) -> str:
        {DOC}
        return time.sleep(1000) if a else os._exit(1)

    async def _meet(self, count):
        with open("met", "a") as file:
            file.write("x")
        while os.path.getsize("met") < count:
            await asyncio.sleep(0.01)

def total_of(environment):
    return environment.total

def make():
    return Game()

async def judge(environments, prompts, log_extra, **_):
    assert prompts[0] == [{{"role": "user", "content": "Go. Play."}}]
    for one in environments:
        assert isinstance(one, Game) and not hasattr(one, "absent") and not one.lock.locked()
        one.total += 100
    log_extra("resets", [one.resets for one in environments])
    log_extra("reports", [one.report for one in environments])
    with multiprocessing.Pool(2) as pool:
        assert pool.map(total_of, environments * 20, 1) == [one.total for one in environments] * 20
    await asyncio.gather(*(one._meet(len(environments)) for one in environments))
    scores = [await one._doubled() - 200 for one in environments]
    os.remove("met")
    for one in environments:
        one.total -= 100
    return scores
"""


@pytest.fixture(scope="module")
def game(folder):
    (folder / "game.py").write_text(GAME)
    options = ["algorithm.rewards=[game.py:judge]", "algorithm.tool_timeout_s=2"]
    return ScriptedEpisodes(folder, "algorithm.environment=game.py:make", *options)


def test_each_episode_has_its_own_environment_which_rewards_can_use(game):
    adding = call("add", a=1, b=2)
    scripts = [adding, adding, "So."], [adding, call("reset", row=1), "So."]
    for resets in (1, 2):
        (three, six), (also_three, refusal) = game.replies(*scripts)
        assert (three, six, also_three) == ("3", "6", "3") and "reset not found" in refusal
        records = game.experience.records
        assert [one["resets"] for one in records] == [resets] * 2
        assert [one["reports"]["total"] for one in records] == [106, 103]
        np.testing.assert_allclose(game.experience.data[0].rewards, [12 + 0.6, 6 + 0.3])
        assert game.experience.metrics["rewards/make"] == pytest.approx(0.45)


def test_an_environment_outlives_a_time_out_and_is_reset_after_a_crash(game):
    adding = call("add", a=1, b=2)
    late, crashed, _ = game.replies(
        *([adding, call("stall", a=a), adding, "So."] for a in (1, 0)), ["So."]
    )
    assert late[2] == "6" and "took over 2 seconds" in late[1]
    assert crashed[2] == "3" and "status 1. The environment has been reset." in crashed[1]
    assert game.experience.data[0].rewards.tolist() == [12.6, 0, 0]  # A crash gets the worst.


@pytest.mark.parametrize(
    ("marker", "message"),
    [("broken", "in 3 attempts: AssertionError.*It is broken.*game.py:1"), ("long", "max_length")],
)
def test_a_reset_that_cannot_be_used_ends_the_run(game, folder, marker, message):
    (folder / marker).touch()
    with pytest.raises(RunError, match=message):
        game.play(["So."], ["So."])
    (folder / marker).unlink()


CLEANING = """
class Sandbox:
    def reset(self):
        pass

    def get_reward(self):
        return 0

    def __del__(self):
        with open("cleaned", "a") as marks:
            marks.write("x")
"""


def test_environments_can_clean_up_when_the_job_ends(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cleaning.py").write_text(CLEANING)
    run = ScriptedEpisodes(tmp_path, "algorithm.environment=cleaning.py:Sandbox")
    run.play(["So."], ["So."], ["So."])
    close_workers()
    assert (tmp_path / "cleaned").read_text() == "xxx"


INHERITING = """
import itertools, os, random, subprocess
import numpy, psutil, torch, tqdm

GENERATORS = numpy.random.default_rng(), random.Random(1)
BY_NUMPY, BY_PYTHON = GENERATORS
NUMBERS = itertools.count()
IMPORTED_BY = os.getpid()
torch.set_num_threads(2)
TABLE = torch.stack([torch.ones(2**20) for _ in tqdm.trange(2)]).exp()

def draw() -> str:
    "Draw."
    subprocess.run("true &", shell=True)
    assert IMPORTED_BY != os.getpid() and TABLE.exp().sum() > 0 and not psutil.Process().children()
    return f"{BY_NUMPY.integers(10**9)} {BY_PYTHON.randrange(10**9)}"
"""


def test_forks_share_what_the_import_loaded_but_no_random_numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inheriting.py").write_text(INHERITING)
    with mock.patch.object(toolbox.logger, "info") as info:
        run = ScriptedEpisodes(tmp_path, "algorithm.tools=[inheriting.py:draw]")
    [remark] = info.call_args_list
    assert "own copy of inheriting.NUMBERS" in remark.args[0]
    first, again = (run.replies(*[[call("draw"), "So."]] * 3) for _ in range(2))
    assert first == again and len({int(x) for [reply] in first for x in reply.split()}) == 6


@pytest.mark.parametrize(
    ("setting", "code", "message"),
    [
        ("tools=[bad.py:f]", "def f(a): pass", "algorithm.tools: .* f .*needs type hints"),
        ("tools=[bad.py:g]", "", "algorithm.tools: bad.py has no function or class named g"),
        ("tools=[bad.py:f]", "1 / 0", "cannot load bad.py:f: ZeroDivisionError.*bad.py:1"),
        ("tools=[bad.py:f,bad.py:f]", f"def f(a: int): {DOC}", "two tools are named f"),
        ("tools=[calculator]", "", "algorithm.tools: calculator names no code"),
        ("environment=bad.py:E", "E = {}", "algorithm.environment: E is a mapping"),
        ("environment=bad.py:E", "class E: pass", "algorithm.environment: E has no method `reset`"),
        ("environment=bad.py:E", "class E:\n def reset(self): pass", "has no `get_reward`"),
    ],
)
def test_code_that_cannot_work_is_refused(tmp_path, monkeypatch, setting, code, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.py").write_text(code)
    with pytest.raises(UserError, match=message):
        ScriptedEpisodes(tmp_path, f"algorithm.{setting}")


def test_rows_that_are_no_chats_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"rows.jsonl.*need a chat"):
        ScriptedEpisodes(tmp_path, "algorithm.tools=[tests.tools:add]", row={"prompt": "1 + 1 ="})


def test_an_environment_has_no_default_reward_beside_its_own():
    grpo = ["algorithm=grpo", "algorithm.environment=game.py:Game"]
    assert compose(*grpo).algorithm.rewards == []
    assert compose(*grpo, "algorithm.rewards=[exact_match]").algorithm.rewards == ["exact_match"]
