"""The loop that every worker runs, whoever started it."""

import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from raymoe.config import TrainingError
from raymoe.config.memory import least_need, memory_bytes
from raymoe.hf.published import architecture_of
from raymoe.ops import library
from raymoe.run.checkpoint import Checkpoints, is_sane
from raymoe.run.folder import Run, rewind_keys
from raymoe.run.history import HistoryWriter
from raymoe.run.io_group import IOGroup
from raymoe.run.lock import RunLock
from raymoe.run.saved import read_run
from raymoe.run.store import CheckpointStore
from raymoe.run.worker_data import open_data
from raymoe.storage import StoragePath, reason
from raymoe.train.callbacks import Callbacks
from raymoe.train.events import Logged, Notice, Report, Started
from raymoe.train.machine import peak_flops, tune_allocator
from raymoe.train.metrics import Speed, count_parameters, mean_losses, step_metrics
from raymoe.train.parallelize import check_model_keys
from raymoe.train.trainer import Diverged, Trainer

BLOWN_UP = 10  # times the last step's loss, or a blind guess's if that is higher


def run_worker(
    run: Run,
    device: torch.device,
    report: Report,
    stop: Callable[[], bool] = lambda: False,
    alive: Callable[[], object] = lambda: None,
) -> dict[str, Any]:
    """Trains to the last step, or until `stop` is true on any worker. Returns the last record.

    `alive` is called as long work goes on. With several workers, the default process group must exist. Only
    the first writes metrics and reports.
    """
    group = IOGroup(run.config.cluster.timeout_s, alive)
    report = report if group.rank == 0 else lambda event: None
    history = HistoryWriter(run.lock) if group.rank == 0 else None
    while (record := _attempt(run, device, group, history, report, stop)) is None:
        run = dataclasses.replace(run, changes=[], notices=[])  # they have been told
    group.close()  # not after an error: it could wait for a collective that will never end
    return record


def _attempt(
    run: Run,
    device: torch.device,
    group: IOGroup,
    history: HistoryWriter | None,
    report: Report,
    stop: Callable[[], bool],
) -> dict[str, Any] | None:
    """Returns None if the checkpoint that it loaded cannot train, and an earlier one is to be tried."""
    # Now, so that the compiler's time is not counted as the first step's.
    slow = library.complaint() if device.type == "cpu" and run.config.train.precision != "fp64" else None
    for text in dict.fromkeys(filter(None, group.all_gather(slow))):
        report(Notice(text))
    trainer = _trainer(run, device, group)
    checkpoints = Checkpoints(trainer, run.dir, group, history.sync if history else lambda: None, run.lock.check)
    try:
        with checkpoints:
            for text in checkpoints.load_newest():
                report(Notice(text))
            _warn(checkpoints, report)
            loaded = dataclasses.replace(trainer.progress)
            group.on_rank_zero(lambda: rewind_keys(run, loaded.step))
            try:
                return _steps(run, trainer, checkpoints, history, report, stop)
            except Diverged as error:
                moved, step = checkpoints.fall_back(), checkpoints.healthy
                at_once = trainer.progress.updates == loaded.updates
                if moved and at_once and 0 < step < loaded.step:
                    report(Notice(f"Those weights give no finite gradient, so the run goes back to step {step}."))
                    return None
                raise Diverged(f"{error} {_way_on(run, step, at_once)}") from None
    finally:
        _warn(checkpoints, report)


def _steps(
    run: Run,
    trainer: Trainer,
    checkpoints: Checkpoints,
    history: HistoryWriter | None,
    report: Report,
    stop: Callable[[], bool],
) -> dict[str, Any]:
    config, layout, progress, callbacks = run.config, trainer.layout, trainer.progress, Callbacks(trainer)
    step = progress.step
    final = step >= config.train.steps or (progress.stopped and read_run(run.dir, patient=True).is_over(step, config))
    record = history.rewind(step) if history else {}
    speed = _start(run, trainer, report)
    while not final:
        step += 1
        speed.begin_step()
        with _traced(run.lock, step, layout.rank) if step == config.train.profile_step else nullcontext():
            result = trainer.step()
        with trainer.meter.timing("barrier"):
            stopping, unsaved = layout.sum_on_host([stop(), checkpoints.failed])
        if unsaved:
            checkpoints.wait()  # raises, on all workers at the same step
        speed.end_step(result.tokens)
        checkpoints.judge(result.grad_norm, functools.partial(mean_losses, result, layout))
        _warn(checkpoints, report)
        if skipped := progress.skipped_in_a_row:
            report(Notice(f"Step {step} had a gradient that is not finite, so its update was skipped."))

        metrics = step_metrics(result, config, layout) if callbacks.want("on_step") else {}
        callbacks.notify("on_step", metrics)
        validating = step == config.train.steps or callbacks.state.stopping or step % config.eval.every == 0
        val_loss, of_sets = None, {}
        if validating:
            with trainer.meter.timing("validation"):
                val_loss = trainer.validate()
                of_sets = {f"val_loss/{name}": trainer.validate(rows) for name, rows in trainer.set_samplers.items()}
        if validating or step % config.train.log_every == 0:
            metrics = (metrics or step_metrics(result, config, layout)) | speed.take()
            if val_loss is not None:
                metrics["val_loss"] = val_loss
                metrics |= of_sets
                callbacks.notify("on_validation", metrics)
            record = _record(step, metrics | callbacks.take_logged())
            if history:
                history.append(record)
            report(Logged(record))
        progress.stopped = callbacks.state.stopping and step < config.train.steps
        last = progress.stopped or step == config.train.steps
        if last and val_loss is not None and not is_sane(val_loss, config.model.vocab):
            report(_poor_end(metrics["loss"], val_loss, config.model.vocab, skipped))
        final = last or stopping > 0
        if final or skipped < 2:  # a streak would push healthy checkpoints out, with the same weights each time
            trainer.meter.switch("saving")
            callbacks.keep_states()
            folder = checkpoints.save(val_loss, scheduled=final or step % config.checkpoint.every == 0, final=final)
            if folder and callbacks.want("on_save"):
                checkpoints.wait()
                callbacks.notify("on_save", metrics or step_metrics(result, config, layout), str(folder))
    return record


def _poor_end(loss: float, val_loss: float, vocab: int, skipped: int) -> Notice:
    """No step follows the last to show that its update blew the weights up. Overfitting only gets a notice."""
    if skipped:
        raise Diverged("The weights have diverged: the last step's gradient was not finite. Try a lower optim.lr.")
    guess, losses = math.log(vocab), f"val_loss is {val_loss:.4g}, after a loss of {loss:.4g}"
    limit = BLOWN_UP * max(loss, guess, math.log(256))  # with a few tokens, memorising alone gives many times the guess
    if not (2 * guess <= val_loss < limit or math.isclose(val_loss, loss, rel_tol=1e-6)):
        raise Diverged(f"The weights have diverged in the last update: {losses}. Try a lower optim.lr.")
    return Notice(f"The run ends no better than a blind guess, which scores {guess:.4g}: {losses}.")


def _way_on(run: Run, healthy: int, at_once: bool) -> str:
    if healthy:
        return f"With the same run.dir, the run goes on from the healthy checkpoint of step {healthy}."
    if at_once and run.config.run.fork_from:
        return "The weights that it was forked from do not train. Fork an earlier checkpoint, in another run.dir."
    return "With the same run.dir, the run starts again."


def _warn(checkpoints: Checkpoints, report: Report) -> None:
    for text in checkpoints.warnings():
        report(Notice(text))


def _trainer(run: Run, device: torch.device, group: IOGroup) -> Trainer:
    config = run.config
    need = least_need(config, None if config.model.custom else architecture_of(config.model, run.source))
    if device.type == "cuda":
        need.check(torch.cuda.mem_get_info(device)[1], "its GPU")
    else:
        need.check(memory_bytes(), "its machine")
    corpus = open_data(run, group)
    if device.type == "cpu":
        tune_allocator(config.parallel.shard)
    resuming = group.on_rank_zero(
        lambda: any(map(CheckpointStore(run.dir).is_committed, CheckpointStore(run.dir).steps()))
    )
    check_model_keys(config)
    trainer = Trainer(config, corpus, device, pretrained=not resuming, source=run.source)

    def after_forward(*_: object) -> None:
        group.alive()

    trainer.model.register_forward_hook(after_forward)
    return trainer


def _start(run: Run, trainer: Trainer, report: Report) -> Speed:
    (total, active, in_matmuls), device = count_parameters(trainer.model, trainer.layout), trainer.device
    model, flops_per_token = run.config.model, 6 * in_matmuls
    if not model.custom:
        architecture = architecture_of(model, run.source)
        flops_per_token = (architecture.sizes if model.own_code() else architecture.tuned(run.config)).flops_per_token
    for text in [*run.notices, *([f"This command changes {', '.join(run.changes)}."] if run.changes else [])]:
        report(Notice(text))
    peak = (run.config.train.peak_tflops or 0) * 1e12 or peak_flops(device, trainer.precision)
    speed = Speed(trainer.meter, trainer.layout, device, flops_per_token, peak)
    layout = trainer.layout.workers, trainer.layout.expert, trainer.layout.context, trainer.layout.pipeline
    report(Started(trainer.progress.step, total, active, device.type, trainer.precision, *layout))
    return speed


def _record(step: int, metrics: dict[str, Any]) -> dict[str, Any]:
    lost = [name for name, value in metrics.items() if not isinstance(value, list) and not math.isfinite(value)]
    return {"step": step} | metrics | dict.fromkeys(lost)


@contextmanager
def _traced(lock: RunLock, step: int, rank: int) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profile:
        yield
    lock.check()
    trace = lock.folder / "traces" / f"step-{step}-worker-{rank}.json"
    try:
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(str(StoragePath(folder) / trace.name))
            (StoragePath(folder) / trace.name).copy_to(trace)
    except OSError as error:
        raise TrainingError(f"Could not write {trace}: {reason(error)}.") from error
