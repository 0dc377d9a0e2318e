"""Episodes on real servers, which keep the earlier turns in their prefix caches."""

import json

import pytest

from tests import calling_model
from tests.calling_model import recorded_steps
from tests.harness import layout
from tests.servers.running import WITH_KEY, RunningServer, asks_for_completions, proxy, sampling_on
from tests.test_episodes import ENVIRONMENT, assert_equals_plain_torch


@pytest.fixture(scope="module")
def servers(caller, tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    first, second = (RunningServer(caller, logs / f"{number}.log") for number in range(2))
    with first, second:
        yield first, second


@pytest.fixture
def options(caller, tmp_path):
    return [*calling_model.overrides(caller, tmp_path), *ENVIRONMENT]


def test_updates_equal_plain_torch(train, servers, options, caller, tmp_path):
    answers = []

    def note(content):
        if b'"output_ids"' in content and (answer := json.loads(content))["output_ids"]:
            answers.append(answer["meta_info"])
        return content

    with proxy(servers[0], lambda *_: None, note) as front:
        run = train(*options, *sampling_on(front), *layout("tp=2 dp=2"), env=WITH_KEY)
    assert_equals_plain_torch(run, caller, recorded_steps(tmp_path))
    later_turns = [one for one in answers if one["prompt_tokens"] > 45]
    assert len(answers) == sum(8 * row["rollout/turns_mean"] for row in run.steps)
    assert later_turns and all(one["cached_tokens"] > 23 for one in later_turns)


def test_stale_episodes_go_on_when_their_server_is_lost_and_repeat_no_call(
    train, servers, options, tmp_path
):
    def fail_in_a_later_turn(route, request):
        return (
            500 if asks_for_completions(route, request) and len(request["input_ids"]) > 45 else None
        )

    with proxy(servers[0], fail_in_a_later_turn) as failing:
        run = train(
            *options, *sampling_on(failing, servers[1]), "rollout.max_staleness=1", env=WITH_KEY
        )
    assert run.steps[-1]["rollout/servers"] == 1 and run.steps[-1]["rollout/staleness"] == 1
    sums = 0
    for step in recorded_steps(tmp_path):
        for episode in (episode for group in step.values() for episode in group):
            answered = episode["messages"][:-1]  # The last turn's calls may have been made too.
            calls = [call for message in answered for call in message.get("tool_calls", [])]
            replies = [message["content"] for message in answered if message["role"] == "tool"]
            total = 0
            for call, reply in zip(calls, replies, strict=True):
                if "a" in (arguments := call["function"]["arguments"]):
                    total, sums = total + arguments["a"] + arguments["b"], sums + 1
                    assert reply == str(total)
    assert sums > 5
