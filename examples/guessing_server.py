"""An OpenEnv server with a guessing game. Start it with `python examples/guessing_server.py`."""

import argparse
import random

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    number: int


class Hint(Observation):
    text: str


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **kwargs):
        self._secret = random.Random(seed).randint(1, 8)
        self._guesses = 0
        return Hint(text="I am thinking of a number from 1 to 8.")

    def step(self, action, timeout_s=None, **kwargs):
        self._guesses += 1
        if action.number == self._secret:
            return Hint(text="Right.", reward=1 / self._guesses, done=True)
        return Hint(text="Higher." if action.number < self._secret else "Lower.", reward=0.0)

    @property
    def state(self):
        return State(step_count=self._guesses)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--sessions", type=int, default=256, help="one for each episode of a step")
    args = parser.parse_args()
    app = create_fastapi_app(Guessing, Guess, Hint, max_concurrent_envs=args.sessions)
    uvicorn.run(app, host="127.0.0.1", port=args.port, log_level="warning")
