from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_like.data.store.order import BatchOrder


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 40), st.lists(st.integers(1, 50), min_size=1), st.integers(0, 2**32 - 1))
def test_resuming_with_any_batch_size_visits_each_row_once_an_epoch(size, batch_sizes, seed):
    seen = []
    while len(seen) < 2 * size:
        batch_size = batch_sizes[len(seen) % len(batch_sizes)]
        batch = BatchOrder(size, batch_size, True, seed).batch(len(seen))
        assert len(batch) == min(batch_size, size - len(seen) % size)
        seen += batch.tolist()
    whole = BatchOrder(size, size, True, seed)
    assert seen == [*whole.batch(0), *whole.batch(size)]
    assert sorted(seen[:size]) == sorted(seen[size:]) == list(range(size))


def test_without_shuffling_batches_follow_the_file():
    order = BatchOrder(5, 2, False, 7)
    assert order.steps_per_epoch == 3
    assert [order.batch(at).tolist() for at in (0, 2, 4, 5)] == [[0, 1], [2, 3], [4], [0, 1]]


def test_each_epoch_and_seed_has_its_own_order():
    orders = {tuple(BatchOrder(30, 30, True, seed).batch(at)) for seed in (0, 1) for at in (0, 30)}
    assert len(orders) == 4
