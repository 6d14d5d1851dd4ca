import random

import numpy as np
import pytest

from raymoe.data import training_order, validation_order
from raymoe.data.sampler import mixed_order


def test_each_epoch_visits_each_row_once():
    for rows in [*range(1, 40), 255, 256, 257, 10_007]:
        epochs = training_order(rows, rows, 0, 3 * rows).reshape(3, rows)
        assert (np.sort(epochs) == np.arange(rows)).all(), rows


def test_epochs_and_seeds_give_different_orders():
    seeds = [0, 1, 2, 2**64, 2**64 + 1, 10**40]
    orders = {tuple(epoch) for seed in seeds for epoch in training_order(50, seed, 0, 200).reshape(4, 50)}
    assert len(orders) == 4 * len(seeds)


def test_slices_join_into_the_same_stream_across_epochs():
    whole = training_order(37, 5, 0, 200)
    for start, count in [(0, 1), (30, 16), (36, 80), (199, 1), (7, 0)]:
        assert training_order(37, 5, start, count).tolist() == whole[start : start + count].tolist()


def test_rows_are_as_well_mixed_as_by_a_true_shuffle():
    epochs = training_order(30, 0, 0, 30 * 3000).reshape(3000, 30)
    placed, followed = np.zeros((30, 30)), np.zeros((30, 30))
    np.add.at(placed, (np.arange(30), epochs), 1)
    np.add.at(followed, (epochs[:, :-1], epochs[:, 1:]), 1)
    for counts in (placed, followed[~np.eye(30, dtype=bool)]):
        assert 8 < counts.std() < 12  # about Poisson, with mean 100


def test_a_far_position_of_a_huge_corpus_needs_no_table():
    order = training_order(10**15, 0, 10**17, 1000)
    assert order.dtype == np.int64
    assert len(set(order)) == 1000
    assert set(order // 10**14) == set(range(10))


def test_the_order_is_pinned_because_resumed_runs_depend_on_it():
    assert training_order(1000, 0, 996, 8).tolist() == [264, 904, 561, 588, 913, 446, 230, 199]


@pytest.mark.parametrize(
    ("rows", "limit", "expected"),
    [(3, None, [0, 1, 2]), (3, 8, [0, 1, 2]), (100, 4, [12, 37, 62, 87]), (5, 4, [0, 1, 3, 4]), (9, 1, [4])],
)
def test_validation_rows_are_distinct_and_evenly_spread(rows, limit, expected):
    assert validation_order(rows, limit).tolist() == expected


@pytest.mark.parametrize("seed", range(8))
def test_a_mix_keeps_its_shares_at_all_times_and_each_source_goes_through_whole_epochs(seed):
    rng = random.Random(seed)
    rows = [rng.choice([1, 7, 20, 1000]) for _ in range(rng.randint(2, 8))]
    weights = [rng.randint(1, 50) for _ in rows]
    order, first_rows = mixed_order(rows, weights, seed, 0, 3000), np.cumsum([0, *rows])
    for first, size, weight in zip(first_rows, rows, weights, strict=False):
        chosen = (first <= order) & (order < first + size)
        assert np.abs(chosen.cumsum() - np.arange(1, 3001) * weight / sum(weights)).max() < 3
        epochs = order[chosen][: chosen.sum() // size * size].reshape(-1, size) - first
        assert (np.sort(epochs) == np.arange(size)).all()
        assert size < 20 or len({tuple(epoch) for epoch in epochs}) == len(epochs)
    for start, count in [(0, 1), (17, 0), (17, 5), (999, 300)]:
        assert mixed_order(rows, weights, seed, start, count).tolist() == order[start : start + count].tolist()


def test_a_mix_is_exact_far_along_and_with_fine_weights():
    order = mixed_order([10**12, 10**12], [10**30 + 1, 3 * 10**30], 0, 10**17, 1000)
    assert (order < 10**12).sum() == 250


def test_sources_of_one_size_have_different_orders():
    order = mixed_order([50, 50], [1, 1], 0, 0, 100)
    assert order[order < 50].tolist() != (order[order >= 50] - 50).tolist()


def test_the_mix_is_pinned_because_resumed_runs_depend_on_it():
    assert mixed_order([100, 100, 100], [3, 2, 1], 0, 996, 6).tolist() == [185, 21, 238, 80, 145, 43]
