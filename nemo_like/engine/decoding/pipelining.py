"""Running bursts of decoding passes through the pipeline stages.

megatron's schedules cannot feed a pass's output back in as the next one's input, so decoding has
this small schedule of its own. There is one batch for each stage, and the batches take turns.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from numpy.typing import NDArray
from torch import Tensor

from nemo_like import heartbeat
from nemo_like.engine.decoding.batching import DecodingBatch
from nemo_like.engine.decoding.bursts import Burst
from nemo_like.engine.decoding.graphs import Graphs
from nemo_like.engine.decoding.replies import ReplyRelay
from nemo_like.engine.decoding.sampling import ROWS_SAMPLED_AT_ONCE, sample_tokens
from nemo_like.engine.layers.lm_head import whole_logits
from nemo_like.engine.layers.routing import RecordedRouting
from nemo_like.engine.layers.stage import Stage
from nemo_like.interfaces import Sampling

_SAMPLED_TAG = 1  # Sets sampled tokens apart from activations, which take the same group on a CPU.
_IDLE_S = 0.002  # Between two looks for replies, while every episode waits for one.


@dataclass
class _RunningBurst:
    burst: Burst
    input_ids: Tensor  # Of the pass in flight. Only the last stage keeps them up to date.
    is_idle: bool  # Its batch waits for replies. Nothing is computed, but there is a report.
    index: int = 0  # Of that pass.
    # On the last stage: what each pass sampled, on the device, and then all of it on the host.
    sampled: list[Tensor] = field(default_factory=list)
    report: Tensor | None = None
    replies: Tensor | None = None
    # If the routing is recorded: what each of this rank's stages chose in each pass.
    chosen: dict[Stage, list[Tensor]] = field(default_factory=dict)

    @property
    def is_in_last_pass(self) -> bool:
        return self.index == len(self.burst.positions) - 1


class DecodingPipeline:
    """Activations go down the stages, and each pass's tokens go from the last to the first.

    Both stay on the device. The hosts learn what was sampled only when a burst ends.
    """

    def __init__(
        self, stages: Sequence[Stage], sampling: Sampling, graphs: Graphs, relay: ReplyRelay
    ) -> None:
        self._stages = stages  # This rank's virtual stages.
        self._sampling = sampling
        self._graphs = graphs
        self._relay = relay
        self._topology = stages[0].topology
        self._running: dict[DecodingBatch, _RunningBurst] = {}
        self._sends: dict[DecodingBatch, list[dist.Work | None]] = {}  # Not yet waited for.
        # The latest output, whose send is posted together with the next receive.
        self._unsent: tuple[DecodingBatch, dist.P2POp] | None = None

    def run(self, batches: Sequence[DecodingBatch]) -> None:
        """Returns when every batch has finished, or has been abandoned for a signal."""
        batches = list(batches)
        while batches:
            for stage in self._stages:
                for batch in list(batches):
                    if stage is self._stages[0] and not self._advance(batch):
                        batches.remove(batch)
                    else:
                        self._forward(stage, batch)
            if batches and all(self._running[batch].is_idle for batch in batches):
                time.sleep(_IDLE_S)

    def _advance(self, batch: DecodingBatch) -> bool:
        """Begin the batch's next pass, if it has one."""
        heartbeat.beat()
        running = self._running.get(batch)
        if running and not running.is_in_last_pass:
            running.index += 1
            return True
        self._send_alone()
        if running:
            self._absorb(batch, self._running.pop(batch))
        burst = batch.next_burst()
        flags = torch.tensor([batch.has_work, bool(burst.sequences)], dtype=torch.int64)
        if self._topology.ep.size() > 1:
            # Other replicas need this one's experts, so it runs padding until they too are done.
            dist.all_reduce(flags, group=self._topology.replicas)
        has_work, computes = flags.tolist()
        if not has_work:
            self._finish_sends(batch)
            return False
        self._running[batch] = _RunningBurst(burst, burst.input_ids, is_idle=not computes)
        return True

    def _absorb(self, batch: DecodingBatch, done: _RunningBurst) -> None:
        shape = len(done.burst.sequences), len(done.burst.positions), 3
        report, replies = done.report, done.replies
        if report is None or replies is None:
            report = self._from_last_stage(torch.empty(math.prod(shape) + 2, dtype=torch.float64))
            replies = self._from_last_stage(torch.empty(int(report[-1]), dtype=torch.int32))
        batch.absorb(done.burst, report[:-2].view(shape).numpy(), self._routing(done))
        self._relay.deliver(batch, replies.numpy())
        if report[-2]:
            batch.abandon()
        self._relay.ask(batch)

    def _from_last_stage(self, values: Tensor) -> Tensor:
        pp = self._topology.pp
        if len(values):
            dist.recv(values, group=pp, group_src=pp.size() - 1, tag=_SAMPLED_TAG)
        return values

    def _routing(self, done: _RunningBurst) -> NDArray[np.int16] | None:
        """On the host, as [tokens, passes, columns]. The burst is over, so the wait is short."""
        if not done.chosen:
            return None
        by_stage = [torch.stack(by_pass, dim=1) for by_pass in done.chosen.values()]
        chosen = torch.cat(by_stage, dim=2).flatten(2)
        if self._topology.sequence_parallel:
            chosen = gather_from_sequence_parallel_region(chosen, group=self._topology.tp)
        return chosen.cpu().numpy().astype(np.int16)

    def _forward(self, stage: Stage, batch: DecodingBatch) -> None:
        running = self._running[batch]
        if running.is_idle:
            if stage.post_process:
                self._finish_sends(batch)
                self._report(batch, running)
            return
        burst = running.burst
        inputs = self._inputs(stage, running)
        if stage is self._stages[0]:
            self._finish_sends(batch)  # The batch's previous pass has been through every stage.
        compute = partial(self._compute, stage, burst)
        arguments = inputs, burst.positions[running.index]
        if burst.suits_graphs:
            output, *chosen = self._graphs.run((stage, batch, len(inputs)), compute, arguments)
        else:
            output, *chosen = compute(*arguments)
        if chosen:
            running.chosen.setdefault(stage, []).extend(chosen)

        if not stage.post_process:
            self._send_on(batch, output)
            return
        # This stays out of the graph, whose memory is kept during training: logits are large.
        sampled = self._sample(stage, output, burst.draws[running.index])
        running.sampled.append(sampled)
        if running.is_in_last_pass:
            self._report(batch, running)
        else:
            running.input_ids = sampled[:, 0].long()
            if not stage.pre_process:
                self._send_on(batch, running.input_ids)

    def _inputs(self, stage: Stage, running: _RunningBurst) -> Tensor:
        """Token ids on the first stage, and activations on the others."""
        if stage.pre_process:
            if running.index == 0 or stage.post_process:
                return running.input_ids
            inputs = torch.empty_like(running.input_ids)
        else:
            rows = len(running.input_ids) // self._topology.sequence_shards
            size = (rows, 1, stage.config.hidden_size)
            inputs = running.input_ids.new_empty(size, dtype=stage.config.params_dtype)
        self._receive(inputs)
        return inputs

    def _compute(
        self, stage: Stage, burst: Burst, inputs: Tensor, positions: Tensor
    ) -> list[Tensor]:
        """One stage's part of one pass: its output, and then its routing if that is recorded.

        The last stage gives only the rows to sample from.
        """
        if not stage.pre_process:
            stage.set_input_tensor(inputs)
        routing = None
        if self._sampling.reports_routing:
            tokens = len(positions) // self._topology.sequence_shards
            top_k = stage.architecture.experts_per_token
            routing = RecordedRouting(tokens, len(stage.layer_range), top_k, positions.device)
        input_ids = inputs if stage.pre_process else None
        hidden = stage(input_ids, positions, burst.pattern(positions), routing=routing)
        if stage.post_process and burst.predicting_rows is not None:
            hidden = hidden.index_select(0, burst.predicting_rows)
        return [hidden] if routing is None else [hidden, routing.chosen]

    def _sample(self, stage: Stage, hidden: Tensor, draws: Tensor) -> Tensor:
        """For each row: its token, that token's logprob and the entropy."""
        tp, vocab = self._topology.tp, stage.architecture.vocab
        sampled = draws.new_empty(len(draws), 3)
        for start in range(0, len(draws), ROWS_SAMPLED_AT_ONCE):
            rows = slice(start, start + ROWS_SAMPLED_AT_ONCE)
            logits = whole_logits(hidden[rows], stage.head_weight, vocab, tp, stage.logit_transform)
            for column, values in enumerate(sample_tokens(logits, draws[rows], self._sampling)):
                sampled[rows, column] = values
        if tp.size() > 1 and len(sampled):
            # A GPU's cumulative sum may round differently from rank to rank.
            dist.broadcast(sampled, group=tp, group_src=0)
        return sampled

    def _report(self, batch: DecodingBatch, done: _RunningBurst) -> None:
        """Tell every stage's host what the burst sampled. Only here does a host wait for a GPU.

        The report also says whether to stop, and which replies have arrived, so that all ranks of
        the replica act on those together.
        """
        tp, pp = self._topology.tp, self._topology.pp
        sampled = torch.empty(0, dtype=torch.float64)
        if done.sampled:
            sampled = torch.stack(done.sampled, dim=1)[: len(done.burst.sequences)].cpu()
        replies = torch.from_numpy(self._relay.take_arrived(batch))
        news = torch.tensor([heartbeat.should_interrupt(), len(replies)], dtype=torch.float64)
        if tp.size() > 1:
            dist.broadcast(news, group=tp, group_src=0)
            if tp.rank():
                replies = replies.new_empty(int(news[1]))
            if len(replies):
                dist.broadcast(replies, group=tp, group_src=0)
        done.report, done.replies = torch.cat([sampled.flatten(), news]), replies
        for rank in range(pp.rank()):
            for values in filter(len, (done.report, replies)):
                send = dist.isend(values, group=pp, group_dst=rank, tag=_SAMPLED_TAG)
                self._sends.setdefault(batch, []).append(send)

    def _send_on(self, batch: DecodingBatch, output: Tensor) -> None:
        pp = self._topology.pp
        following = (pp.rank() + 1) % pp.size()
        self._unsent = batch, dist.P2POp(dist.isend, output, group=pp, group_peer=following)

    def _receive(self, inputs: Tensor) -> None:
        """The receive is posted together with the send that the previous pass left waiting.

        The stages form a ring. If every rank sent first, each send would wait for a receive that
        is queued behind another send.
        """
        pp = self._topology.pp
        previous = (pp.rank() - 1) % pp.size()
        operations = [dist.P2POp(dist.irecv, inputs, group=pp, group_peer=previous)]
        if self._unsent is not None:
            operations.append(self._unsent[1])
            self._unsent = None
        for work in dist.batch_isend_irecv(operations):
            work.wait()

    def _send_alone(self) -> None:
        """Post the waiting send now. The host is about to wait for tokens that may depend on it."""
        if self._unsent is not None:
            (batch, send), self._unsent = self._unsent, None
            self._sends.setdefault(batch, []).extend(dist.batch_isend_irecv([send]))

    def _finish_sends(self, batch: DecodingBatch) -> None:
        for send in self._sends.pop(batch, []):
            assert send is not None
            send.wait()
