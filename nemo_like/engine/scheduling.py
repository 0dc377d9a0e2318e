"""From a global batch to each DP rank's microbatches, and the figures that describe them."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nemo_like.config import Config
from nemo_like.engine.microbatches import GlobalBatch
from nemo_like.interfaces import Metrics
from nemo_like.planning.bundles import Bundle, Bundler
from nemo_like.planning.planner import Planner
from nemo_like.planning.prefixes import common_prefixes


@dataclass(frozen=True)
class Schedule:
    batch: GlobalBatch  # With the prefixes that these bundles share.
    ranks: list[list[list[Bundle]]]  # DP rank -> microbatch, in running order -> its bundles.
    metrics: Metrics


def schedule_batch(
    batch: GlobalBatch,
    needed: Sequence[int] | None,
    planner: Planner,
    config: Config,
    quick: bool = False,
) -> Schedule:
    started = time.perf_counter()
    # A router's loss counts every token.
    shares = config.packing.share_prompts and not (
        planner.packing.padded or config.model.router_aux_coef
    )
    plans_groups = shares and planner.partition == "balanced"  # The others place single samples.
    if needed is None or config.model.router_aux_coef:
        needed = range(len(batch.samples))
    groups = defaultdict(list)
    for index in needed:
        group = batch.samples[index].group if plans_groups else None
        groups[group, index if group is None else None].append(index)
    prefixes = list(batch.prefixes)
    bundler = Bundler(batch.lengths, batch.target_counts, prefixes, planner.packing, planner.cost)
    bundles: list[Bundle] = [tuple(members) for members in groups.values()]
    costs = None
    if len(bundles) < len(needed):
        bundles = bundler.bundle(bundles, planner.dp, config.parallel.pp)
        costs = [bundler.cost(bundle) for bundle in bundles]
    lengths = [bundler.tokens(bundle) for bundle in bundles]
    targets = [sum(batch.target_counts[index] for index in bundle) for bundle in bundles]
    plan = planner.plan(lengths, targets, costs, quick=quick)
    ranks = [[[bundles[item] for item in items] for items in rank] for rank in plan]
    for microbatch in (microbatch for rank in ranks for microbatch in rank) if shares else ():
        _bundle_singles(microbatch, batch, prefixes, planner.packing.multiple)
    bundles = [bundle for rank in ranks for microbatch in rank for bundle in microbatch]

    computed = sum(sum(bundler.segments(bundle)) for bundle in bundles)
    flops = 3 * sum(map(bundler.cost, bundles))
    if config.lora.rank:  # Frozen weights get no gradient.
        flops -= planner.cost.per_token * computed + planner.cost.per_target * sum(targets)
    metrics = {
        "time/plan_wait_s": time.perf_counter() - started,
        "train/tokens": sum(batch.lengths),
        "train/target_tokens": batch.global_valid_toks,
        "train/computed_tokens": computed,
        "train/flops": flops,
        **planner.metrics(plan, lengths, targets, costs),
    }
    for number, rank in enumerate(ranks):
        own = [batch.lengths[index] for items in rank for bundle in items for index in bundle]
        metrics[f"max_seq_in_batch/dp_rank_{number}"] = max(own, default=0)
        metrics[f"tokens/dp_rank_{number}"] = sum(own)
    return Schedule(replace(batch, prefixes=prefixes), ranks, metrics)


def _bundle_singles(
    microbatch: list[Bundle], batch: GlobalBatch, prefixes: list[int], multiple: int
) -> None:
    """In place. It only removes tokens, so the microbatch still fits."""
    singles = {one[0]: batch.samples[one[0]].input_ids for one in microbatch if len(one) == 1}
    found = common_prefixes(singles, multiple)
    microbatch[:] = [*(bundle for bundle in microbatch if len(bundle) > 1), *found]
    for bundle, prefix in found.items():
        for index in bundle:
            prefixes[index] = prefix
