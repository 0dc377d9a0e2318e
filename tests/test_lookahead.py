"""`partition.lookahead` moves outliers within a window, and loses and repeats nothing."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.data.store.order import BatchOrder, Lookahead
from nemo_like.planning.lookahead import regroup
from tests import reference
from tests.conftest import LENGTHS
from tests.harness import layout

DATA = st.lists(st.integers(1, 500), min_size=1, max_size=90).map(np.array)


def draw(order, lengths, window, steps):
    batches, pending = [], []
    for _ in range(steps):
        rows, pending = Lookahead(order, lengths, window).batch(sum(map(len, batches)), pending)
        batches.append(rows)
    return batches


@settings(derandomize=True, deadline=None)
@given(DATA, st.integers(1, 25), st.integers(1, 5), st.booleans())
def test_steps_keep_their_size_and_rows_stay_in_their_window(lengths, size, window, shuffle):
    order = BatchOrder(len(lengths), size, shuffle, 3)
    count = order.steps_per_epoch
    plain, moved = (draw(order, lengths, steps, 2 * count) for steps in (1, window))
    starts = np.cumsum([0, *map(len, plain[:-1])])
    assert plain == [order.batch(start).tolist() for start in starts]
    assert list(map(len, moved)) == list(map(len, plain))
    for epoch in (0, count):
        for first in range(epoch, epoch + count, window):
            span = slice(first, min(first + window, epoch + count))
            assert sorted(np.concatenate(moved[span])) == sorted(np.concatenate(plain[span]))


@settings(derandomize=True, deadline=None)
@given(DATA, st.lists(st.tuples(st.integers(1, 25), st.integers(1, 5)), min_size=1))
def test_batch_size_and_window_may_change_at_any_step(lengths, changes):
    seen, pending, total, step = [], [], len(lengths), 0
    while len(seen) < 2 * total:
        size, window = changes[step % len(changes)]
        order = Lookahead(BatchOrder(total, size, True, 0), lengths, window)
        rows, later = order.batch(len(seen), pending)
        assert len(rows) == min(size, total - len(seen) % total)
        assert (rows + later)[: len(pending)] == pending
        seen, pending, step = seen + rows, later, step + 1
    assert sorted(seen[:total]) == sorted(seen[total:]) == list(range(total))


def test_outliers_share_a_step_and_few_other_samples_move():
    first, second = [100] * 20, [100] * 20
    first[3], second[5] = 1900, 2000
    groups = regroup([first, second])
    assert {3, 25} <= set(groups[1]) and len(set(groups[0]) - set(range(20))) == 1
    assert regroup([]) == [] and regroup([[], [5]]) == [[], [0]]


def test_a_resume_in_mid_window_follows_the_reference_in_another_layout(train, model_dir, rows):
    window = "partition.lookahead=2", "trainer.batch_size=11", "trainer.epochs=2"
    train(*window, *layout("dp=2"), "trainer.stop_after=1")
    run = train(*window, *layout("pp=2"))
    batches = draw(BatchOrder(len(rows), 11, False, 0), np.array(LENGTHS), 2, 4)
    assert batches[0] != list(range(11))
    samples = [[rows[row] for row in batch] for batch in batches]
    reference.assert_same_history(
        run.steps, reference.train(reference.load(model_dir), samples, 1e-3)
    )
