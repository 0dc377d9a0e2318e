"""Generation with the policy's own sharded weights.

Each copy of the weights (DP x CP) takes a share of the prompts, and splits it into one lane for
each pipeline stage, so that every stage has a lane to work on while the others move on.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_like.collectives import from_all_ranks
from nemo_like.engine.cpu_matmul import constant_weights
from nemo_like.engine.kv_cache import CacheShape
from nemo_like.engine.lane import Lane, Step
from nemo_like.engine.lm_head import whole_logits
from nemo_like.engine.model import Stage
from nemo_like.engine.sampling import sample_tokens
from nemo_like.errors import RunError
from nemo_like.planning.packing import Packing
from nemo_like.policy import Completion, Request, Sampling

_ROWS_SAMPLED_AT_ONCE = 256


@torch.no_grad()
def generate(
    stages: Sequence[Stage],
    requests: Sequence[Request],
    count: int,
    sampling: Sampling,
    prefill_tokens: int,
) -> list[list[Completion]]:
    topology, architecture = stages[0].topology, stages[0].architecture
    shape = CacheShape(
        layers=[layer for stage in stages for layer in stage.layer_range],
        kv_heads=max(1, architecture.kv_heads // topology.tp.size()),
        dim=architecture.head_dim,
        dtype=stages[0].config.params_dtype,
        device=topology.device,
    )
    # A rank holds 1/PP of the layers for PP lanes: one whole model's worth of a lane's tokens.
    token_bytes = 2 * architecture.layers * shape.kv_heads * shape.dim * shape.dtype.itemsize
    packing = Packing(prefill_tokens, topology.tp.size() if topology.sequence_parallel else 1)
    share = list(enumerate(requests))[topology.replicas.rank() :: topology.replicas.size()]
    lanes = [
        Lane(
            dict(share[index :: topology.pp.size()]),
            count,
            sampling,
            packing,
            shape,
            cached_tokens=sampling.kv_cache_bytes // token_bytes,
        )
        for index in range(topology.pp.size())
    ]
    weights = [weight for stage in stages for weight in stage.parameters()]
    with constant_weights(reversed(weights)):  # The embedding last: it may never be multiplied.
        _Pipeline(stages, sampling).run(list(lanes))
    own = [lane.completions for lane in lanes] if topology.leads_weights else []
    done = {
        key: value for rank in from_all_ranks(own) for lane in rank for key, value in lane.items()
    }
    return [[done[index, member] for member in range(count)] for index in range(len(requests))]


class _Pipeline:
    """Activations go down the stages; sampled tokens come back from the last, on the host."""

    def __init__(self, stages: Sequence[Stage], sampling: Sampling) -> None:
        self._stages, self._sampling = stages, sampling
        self._topology = stages[0].topology
        self._steps: dict[Lane, Step] = {}
        self._sampled: dict[Lane, Tensor] = {}
        self._sends: dict[Lane, list[dist.Work | None]] = {}

    def run(self, lanes: list[Lane]) -> None:
        while lanes:
            for stage in self._stages:
                for lane in list(lanes):
                    if stage is self._stages[0] and not self._advance(lane):
                        lanes.remove(lane)
                    else:
                        self._forward(stage, lane)

    def _advance(self, lane: Lane) -> bool:
        """Take in the lane's last tokens and begin its next step, if it has one."""
        if step := self._steps.pop(lane, None):
            sampled = self._sampled.pop(lane, None)
            if sampled is None:
                pp = self._topology.pp
                sampled = torch.empty(len(step.drafts), 3, dtype=torch.float64)
                dist.recv(sampled, group=pp, group_src=pp.size() - 1)
            lane.absorb(step, sampled.tolist())
        has_work = torch.tensor(int(lane.has_work))
        if self._stages[0].config.expert_model_parallel_size > 1:
            # Other replicas need this one's experts, so it runs padding until they too are done.
            dist.all_reduce(has_work, group=self._topology.replicas)
        if not has_work:
            self._finish_sends(lane)
            return False
        self._steps[lane] = lane.next_step()
        return True

    def _forward(self, stage: Stage, lane: Lane) -> None:
        step, pp, device = self._steps[lane], self._topology.pp, self._topology.device
        input_ids, positions = torch.tensor([step.input_ids, step.positions]).to(device)
        if not stage.pre_process:
            rows = len(positions) // (
                stage.topology.tp.size() if stage.config.sequence_parallel else 1
            )
            size = (rows, 1, stage.config.hidden_size)
            received = torch.empty(size, dtype=stage.config.params_dtype, device=device)
            dist.recv(received, *self._link(pp.rank() - 1, pp.rank() == 0))
            stage.set_input_tensor(received)
        if stage is self._stages[0]:
            self._finish_sends(lane)  # The step that they belong to has come full circle.
        hidden = stage(input_ids if stage.pre_process else None, positions, step.visibility)
        sends = self._sends.setdefault(lane, [])
        if stage.post_process:
            sampled = self._sampled[lane] = self._sample(stage, step, hidden)
            sends += [dist.isend(sampled, group=pp, group_dst=rank) for rank in range(pp.rank())]
        else:
            sends.append(dist.isend(hidden, *self._link(pp.rank() + 1, pp.rank() + 1 == pp.size())))

    def _link(self, stage: int, wraps: bool) -> tuple[int, dist.ProcessGroup | None]:
        """An interleaved pipeline's way back to the first rank has a channel of its own."""
        pp = self._topology.pp
        return dist.get_global_rank(pp, stage % pp.size()), None if wraps else pp

    def _finish_sends(self, lane: Lane) -> None:
        for send in self._sends.pop(lane, []):
            assert send is not None
            send.wait()

    def _sample(self, stage: Stage, step: Step, hidden: Tensor) -> Tensor:
        """A row for each draft: its token, its logprob and the entropy."""
        tp = self._topology.tp
        draws = torch.tensor([draft.random.random() for draft in step.drafts], dtype=torch.float64)
        sampled = torch.empty(len(draws), 3, dtype=torch.float64)
        for start in range(0, len(draws), _ROWS_SAMPLED_AT_ONCE):
            block = slice(start, start + _ROWS_SAMPLED_AT_ONCE)
            rows = hidden[step.rows[block]]
            logits = whole_logits(rows, stage.head_weight, stage.architecture.vocab, tp)
            choice = sample_tokens(logits, draws[block].to(hidden.device), self._sampling)
            sampled[block] = torch.stack([values.double() for values in choice], dim=1)
        if tp.size() > 1:  # A GPU's cumulative sum may round differently from rank to rank.
            dist.broadcast(sampled, group=tp, group_src=0)
        if not sampled.isfinite().all():
            raise RunError("The model's logits are not finite: it has diverged. Lower optim.lr.")
        return sampled
