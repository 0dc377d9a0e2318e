"""A job's real episodes, tools and rewards, around a sampler that says what it is told to."""

from concurrent.futures import ThreadPoolExecutor

from nemo_like.interfaces import Models
from nemo_like.sample import Sample, Trajectory
from nemo_like.training.job import prepare_job
from nemo_like.training.ranks import make_algorithm
from tests.calling_model import tagged
from tests.harness import compose, write_jsonl


def call(name, **arguments):
    return tagged({"name": name, "arguments": arguments})


class ScriptedEpisodes:
    def __init__(self, folder, *overrides, row=None):
        rows = write_jsonl(
            folder / "rows.jsonl", [row or {"question": "Go.", "answer": "5", "row": 1}]
        )
        settings = ["model=tiny", "device=cpu", "algorithm=grpo", f"data.train={rows}"]
        self.job = prepare_job(compose(*settings, "algorithm.max_new_tokens=1000", *overrides))
        self.algorithm = make_algorithm(self.job, 10)
        self.tokenizer = self.job.source.tokenizer()

    def play(self, *scripts):
        """One step of one group, in which each episode has a script: the texts of its turns."""
        self._scripts = scripts
        object.__setattr__(self.algorithm.config, "group_size", len(scripts))
        return self.algorithm.collect([0], 1, Models(None, self))

    def replies(self, *scripts):
        """For each episode, what its tools said."""
        self.experience = self.play(*scripts)
        transcripts = [record["transcript"] for record in self.experience.records]
        return [[one["content"] for one in each if one["role"] == "tool"] for each in transcripts]

    def sample(self, requests, count, sampling, episodes):
        request = episodes.begin(dict(enumerate(requests)))[0]

        def play(member):
            prompt, tokens, replies = request.prompt_of(member), [], []
            for text in self._scripts[member]:
                turn = self.tokenizer.encode(text + "<|im_end|>", add_special_tokens=False)
                tokens += turn
                reply = episodes.respond((0, member), turn).result().tolist()
                if not 0 < len(reply) < sampling.room_after(len(prompt)) - len(tokens):
                    break
                replies.append(slice(len(tokens), len(tokens) + len(reply)))
                tokens += reply
            sample = Sample.completed(prompt, tokens, [], None, replies)
            return Trajectory(
                len(prompt), len(tokens), sample.target_count, bool(reply), 0, 0, 0, sample
            )

        with ThreadPoolExecutor(count) as threads:
            return [list(threads.map(play, range(count)))]
