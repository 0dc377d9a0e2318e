"""An environment that plays on guessing_server.py, through OpenEnv's client. See docs/agents.md."""

import os

from openenv import GenericEnvClient


class GuessingGame:
    def __init__(self):
        url = os.environ.get("GUESSING_URL", "http://127.0.0.1:8000")
        self.client = GenericEnvClient(base_url=url).sync()

    def reset(self, game: int, **row) -> str:
        """The episodes of a group have one row, and so they all play the same game."""
        self.result = self.client.reset(seed=game)
        return " " + self.result.observation["text"]

    def guess(self, number: int) -> str:
        """Guess the number.

        Args:
            number: Your guess.
        """
        if self.result.done:
            raise ValueError("The game is over.")
        self.result = self.client.step({"number": number})
        return self.result.observation["text"]

    def get_reward(self) -> float:
        return self.result.reward or 0.0
