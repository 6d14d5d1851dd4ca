"""Gloo processes that the distributed tests of a file share. They are forked from one that has imported torch."""

import datetime
import multiprocessing
import multiprocessing.util
import os
import pickle
import traceback
from multiprocessing.connection import wait

import psutil
import torch
import torch.distributed as dist

ANSWER_TIMEOUT_S = 300
PRELOADED = ["pytest", "torch._dynamo", "torch.distributed.fsdp", "raymoe.train.standalone"]
PRELOADED += ["raymoe.testing.gradcheck", "raymoe.hf.causal_lm", "raymoe.hf.load", "benchmarks.families"]
multiprocessing.set_forkserver_preload(PRELOADED)
multiprocessing.util.get_temp_dir()  # for the server's socket: now, before a test moves the temporary folder


def _serve(rank, size, store, pipe):
    torch.seed()  # or the forks would draw the same numbers
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size, timeout=timeout)
    while True:
        try:
            function, args = pickle.loads(pipe.recv_bytes())
            pipe.send_bytes(pickle.dumps((True, function(*args))))
        except EOFError:
            return
        except BaseException:
            pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))


class Workers:
    def __init__(self, size, folder, start="forkserver"):
        context = multiprocessing.get_context(start)
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(rank, size, folder / "store", theirs)))
            self.processes[-1].start()
            theirs.close()

    def run(self, function, *args):
        """Calls a module-level function on every worker, and returns the results by rank."""
        for pipe in self.pipes:
            pipe.send_bytes(pickle.dumps((function, args)))
        results = {}
        try:
            while waiting := [pipe for pipe in self.pipes if pipe not in results]:
                ready = wait(waiting, ANSWER_TIMEOUT_S)
                assert ready, "the workers hang"
                for pipe in ready:
                    succeeded, results[pipe] = pickle.loads(pipe.recv_bytes())
                    assert succeeded, f"worker {self.pipes.index(pipe)} failed:\n{results[pipe]}"
        except BaseException:
            self.close()  # the others may be stuck in a collective
            raise
        return [results[pipe] for pipe in self.pipes]

    @property
    def threads(self):
        return sum(psutil.Process(process.pid).num_threads() for process in self.processes)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
