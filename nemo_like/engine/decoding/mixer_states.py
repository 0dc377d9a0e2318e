"""What a mixer remembers of each active completion: its convolution and recurrent states.

transformers' mixers update those states in place, inside a `DynamicCache`. So that cache is handed
views of our own tensors, which have a row for each completion, and a step copies nothing.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from nemo_like.engine.layers.mixing import Mixer
from nemo_like.errors import UserError
from nemo_like.models.mixer_sizes import StateSlot, state_slots


class MixerStates:
    """Of one mixer. Its first prompt shows how many states it has, and their shapes."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self.tensors: list[Tensor] = []  # Each is [rows, ...].
        self._cache: DynamicCache | None = None
        self._slots: list[StateSlot] = []

    def prefill(self, mixer: Mixer, prompt: Tensor, rows: range) -> Tensor:
        """Run a prompt's [tokens, width], and start the completions in `rows` from its states."""
        self._cache = mixer.new_cache()
        output = mixer(prompt[None], self._cache)[0]
        self._slots = list(state_slots(self._cache))
        states = [holder[key] for holder, key in self._slots]
        if not self.tensors:
            _check_states(self._cache, states)
            self.tensors = [state.new_zeros(self._rows, *state.shape[1:]) for state in states]
        for tensor, state in zip(self.tensors, states, strict=True):
            tensor[rows.start : rows.stop] = state
        return output

    def extend(self, mixer: Mixer, runs: Sequence[Tensor], first_row: int) -> list[Tensor]:
        """Advance consecutive rows, each by its own run of [tokens, width], the longest first.

        Given several tokens at once, many of transformers' mixers would forget their states.
        """
        outputs = []
        for index, tokens in enumerate(pad_sequence(list(runs))):
            rows = sum(len(run) > index for run in runs)
            outputs.append(self.decode(mixer, tokens[:rows], first_row))
        by_row = pad_sequence(outputs)
        return [by_row[row, : len(run)] for row, run in enumerate(runs)]

    def decode(self, mixer: Mixer, hidden: Tensor, first_row: int = 0) -> Tensor:
        """Advance consecutive rows, each by one token of [rows, width].

        The last prompt's cache serves, as it is already marked as having a past.
        """
        for (holder, key), tensor in zip(self._slots, self.tensors, strict=True):
            holder[key] = tensor[first_row : first_row + len(hidden)]
        return mixer(hidden[:, None], self._cache)[:, 0]


def _check_states(cache: DynamicCache, states: list[Tensor]) -> None:
    """A mixer that keeps its past anywhere else would decode as if it had none, or another's."""
    has_keys = any(getattr(layer, "keys", None) is not None for layer in cache.layers)
    if has_keys or not states:
        raise UserError(
            "model.name: this model cannot be decoded, as one of its layers keeps its past outside"
            " the convolution and recurrent states of transformers' cache. Train it with an"
            " algorithm that does not sample, such as algorithm=sft."
        )
