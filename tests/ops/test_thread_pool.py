import threading

import torch

from raymoe.ops.thread_pool import LEAST_WORK, run_shares, split_jobs

CPU = torch.device("cpu")


def test_jobs_are_split_only_if_they_are_even_and_worth_a_thread():
    torch.set_num_threads(2)
    assert split_jobs([150, 0, 140, 145, 151, 3], LEAST_WORK, CPU) == [[4, 2, 5, 1], [0, 3]]
    assert split_jobs([900, 50, 50], LEAST_WORK, CPU) == [[0, 1, 2]]
    assert split_jobs([50, 50], 1, CPU) == [[0, 1]]


def test_each_share_has_a_thread_of_its_own_and_the_callers_thread_count_stays():
    torch.set_num_threads(2)
    assert len(set(run_shares(lambda _: threading.get_ident(), [[0], [1]]))) == 2
    assert run_shares(lambda jobs: (jobs, torch.get_num_threads()), [[0], [1]]) == [([0], 1), ([1], 1)]
    assert torch.get_num_threads() == 2
