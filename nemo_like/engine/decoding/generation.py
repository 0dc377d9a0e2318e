"""Generation with the policy's own sharded weights.

Each copy of the weights (DP x CP) takes a share of the prompts, and splits it into one lane for
each pipeline stage, so that every stage has a lane to work on while the others move on.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_like import heartbeat
from nemo_like.collectives import from_all_ranks
from nemo_like.engine.cpu.matmul import constant_weights
from nemo_like.engine.decoding.kv_cache import CacheShape
from nemo_like.engine.decoding.lane import Lane, Step
from nemo_like.engine.decoding.sampling import ROWS_SAMPLED_AT_ONCE, sample_tokens
from nemo_like.engine.interruption import raise_if_interrupted
from nemo_like.engine.layers.lm_head import whole_logits
from nemo_like.engine.layers.stage import Stage
from nemo_like.engine.transfer import to_device
from nemo_like.errors import Diverged
from nemo_like.interfaces import Completion, Request, Sampling
from nemo_like.planning.decoding import tokens_per_lane
from nemo_like.planning.packing import Packing

_SAMPLED_TAG = 1  # On a CPU, activations may take the same way as the sampled tokens.


@torch.no_grad()
def generate(
    stages: Sequence[Stage],
    requests: Sequence[Request],
    count: int,
    sampling: Sampling,
    prefill_tokens: int,
    stage_layers: Sequence[int],
) -> list[list[Completion]]:
    topology, architecture = stages[0].topology, stages[0].architecture
    shape = CacheShape(
        layers=[layer for stage in stages for layer in stage.layer_range],
        kv_heads=max(1, architecture.kv_heads // topology.tp.size()),
        dim=architecture.head_dim,
        dtype=stages[0].config.params_dtype,
        device=topology.device,
    )
    pp, layer_bytes = topology.pp.size(), 2 * shape.kv_heads * shape.dim * shape.dtype.itemsize
    room = tokens_per_lane(sampling.kv_cache_bytes, layer_bytes, stage_layers, pp)
    packing = Packing(prefill_tokens, topology.tp.size() if topology.sequence_parallel else 1)
    share = list(enumerate(requests))[topology.replicas.rank() :: topology.replicas.size()]
    lanes = [
        Lane(dict(share[index::pp]), count, sampling, packing, shape, room) for index in range(pp)
    ]
    weights = [weight for stage in stages for weight in stage.parameters()]
    with constant_weights(reversed(weights)):  # The embedding last: it may never be multiplied.
        _Pipeline(stages, sampling).run(list(lanes))
    raise_if_interrupted()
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
        self._unsent: tuple[Lane, dist.P2POp] | None = None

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
        self._send_alone()
        if step := self._steps.pop(lane, None):
            sampled = self._sampled.pop(lane, None)
            if sampled is None:
                pp = self._topology.pp
                sampled = torch.empty(len(step.drafts) + 1, 3, dtype=torch.float64)
                dist.recv(sampled, group=pp, group_src=pp.size() - 1, tag=_SAMPLED_TAG)
            *rows, (interrupted, _, _) = sampled.tolist()
            lane.absorb(step, rows)
            heartbeat.beat()
            if interrupted:
                lane.abandon()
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
        input_ids, positions = to_device(torch.tensor([step.input_ids, step.positions]), device)
        if not stage.pre_process:
            rows = len(positions) // (
                stage.topology.tp.size() if stage.config.sequence_parallel else 1
            )
            size = (rows, 1, stage.config.hidden_size)
            received = torch.empty(size, dtype=stage.config.params_dtype, device=device)
            self._receive(received)
            stage.set_input_tensor(received)
        if stage is self._stages[0]:
            self._finish_sends(lane)  # The step that they belong to has come full circle.
        hidden = stage(input_ids if stage.pre_process else None, positions, step.visibility)
        if not stage.post_process:
            following = (pp.rank() + 1) % pp.size()
            self._unsent = lane, dist.P2POp(dist.isend, hidden, group=pp, group_peer=following)
            return
        sampled = self._sampled[lane] = self._sample(stage, step, hidden)
        for rank in range(pp.rank()):
            send = dist.isend(sampled, group=pp, group_dst=rank, tag=_SAMPLED_TAG)
            self._sends.setdefault(lane, []).append(send)

    def _receive(self, activations: Tensor) -> None:
        """In one batch with the last pass's send.

        An interleaved pipeline is a ring. If every rank sent first, each send would wait for a
        receive that is queued behind another send.
        """
        pp = self._topology.pp
        previous = (pp.rank() - 1) % pp.size()
        operations = [dist.P2POp(dist.irecv, activations, group=pp, group_peer=previous)]
        if self._unsent is not None:
            operations.append(self._unsent[1])
            self._unsent = None
        for work in dist.batch_isend_irecv(operations):
            work.wait()

    def _send_alone(self) -> None:
        """Before the host waits for tokens, which may depend on these very activations."""
        if self._unsent is not None:
            (lane, send), self._unsent = self._unsent, None
            self._sends.setdefault(lane, []).extend(dist.batch_isend_irecv([send]))

    def _finish_sends(self, lane: Lane) -> None:
        for send in self._sends.pop(lane, []):
            assert send is not None
            send.wait()

    def _sample(self, stage: Stage, step: Step, hidden: Tensor) -> Tensor:
        """A row for each draft: its token, its logprob and the entropy.

        One more row says whether to stop, so that all ranks of the replica do so at the same step.
        """
        tp = self._topology.tp
        draws = torch.tensor([draft.random.random() for draft in step.drafts], dtype=torch.float64)
        sampled = torch.empty(len(draws) + 1, 3, dtype=torch.float64)
        for start in range(0, len(draws), ROWS_SAMPLED_AT_ONCE):
            block = slice(start, min(start + ROWS_SAMPLED_AT_ONCE, len(draws)))
            rows = hidden[to_device(torch.tensor(step.rows[block]), hidden.device)]
            logits = whole_logits(rows, stage.head_weight, stage.architecture.vocab, tp)
            choice = sample_tokens(logits, to_device(draws[block], hidden.device), self._sampling)
            sampled[block] = torch.stack([values.double() for values in choice], dim=1)
        sampled[-1] = heartbeat.should_interrupt()
        if tp.size() > 1:  # A GPU's cumulative sum may round differently from rank to rank.
            dist.broadcast(sampled, group=tp, group_src=0)
        if not sampled.isfinite().all():
            raise Diverged("The model's logits are not finite: it has diverged. Lower optim.lr.")
        return sampled
