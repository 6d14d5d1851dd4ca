"""Fills in the keys that the data decides: the length of a row of conversations, and that of the run."""

import math
from fractions import Fraction
from typing import Any

from raymoe.config import Config, ConfigError
from raymoe.config.keys import Unset
from raymoe.config.optim import learning_rate
from raymoe.config.presets import STANDS_FOR
from raymoe.config.run import MOST_STEPS
from raymoe.data import Corpus, make_sampler
from raymoe.data.packing import percentiles
from raymoe.hf.published import describe
from raymoe.hf.source import Source

FITS = 99  # percent of the conversations
JUMP = 1.5  # of the rate, from which a resume tells of it
MULTIPLE = 8  # of a fitted length, which matmuls prefer


def for_conversations(config: Config, corpus: Corpus, source: Source | None, stored: Config | None = None) -> Config:
    """`stored` is the config of a run that has begun, which keeps its length."""
    if not corpus.has_chats:
        config.check_length()
        return config
    keys: dict[str, Any] = {"data.isolate_documents": True}
    if source and not config.model.is_decoder and not describe(source).isolates:
        keys["data.packing"] = False
    chats = [part for part in corpus.parts if part.has_chats]
    if isinstance(config.model.seq_len, Unset) and stored:
        keys["model.seq_len"] = stored.model.seq_len
    elif isinstance(config.model.seq_len, Unset) and chats:
        (length,) = percentiles(chats, corpus.root, [FITS])
        step = math.lcm(MULTIPLE, config.parallel.context)
        fitted = step * max(math.ceil((length - 1) / step), 1)
        most = context_length(config, source) or fitted
        keys["model.seq_len"] = min(fitted, most - most % config.parallel.context)
    return config.with_keys(keys)


def context_length(config: Config, source: Source | None) -> int | None:
    """The most positions for which the weights were made, and that the chosen code computes as the source does."""
    if not source:
        return None
    published = describe(source)
    limits = published.positions, published.window if config.model.is_decoder else None
    return min(filter(None, limits), default=None)


def steps_for(config: Config, corpus: Corpus, forked_at: int) -> int:
    """What `train.epochs` or `train.tokens` come to. A fork's count from where it starts."""
    train = config.train
    sampler = make_sampler(config, corpus, "train")
    rows = (
        Fraction(str(train.epochs)) * len(sampler) if train.epochs else (train.tokens or 0) / sampler.tokens_per_row()
    )
    return forked_at + math.ceil(rows / train.global_batch)


def with_length(config: Config, steps: int | None) -> Config:
    """With the `steps` that another key stands for, if any, and with the warm-up's share of them."""
    config = _derived(config, "train.epochs" if config.train.epochs else "train.tokens", steps) if steps else config
    share = config.optim.warmup_share
    return config if share is None else _derived(config, "optim.warmup_share", round(share * config.train.steps))


def schedule_notices(config: Config, before: Config, step: int) -> list[str]:
    """For a run that starts after `step`, which it reached with the keys `before`."""
    optim, steps, notices = config.optim, config.train.steps, []
    if optim.warmup > steps:
        notices.append(
            f"train.steps={steps} ends within optim.warmup={optim.warmup}, so the rate only rises to"
            f" {learning_rate(optim, steps, steps):.3g}, of optim.lr={optim.lr:g}. optim.warmup_share fits any length."
        )
    if 0 < step < steps and step <= before.train.steps:
        old, new = (learning_rate(each.optim, step, each.train.steps) for each in (before, config))
        if new > JUMP * old:
            notices.append(
                f"The rate jumps from {old:.3g} at step {step} to {learning_rate(optim, step + 1, steps):.3g}, as the"
                " schedule follows this command's train.steps and optim keys. For a smaller jump, lower optim.lr."
            )
    if before.train.profile_step != (traced := config.train.profile_step) and traced and traced <= step:
        notices.append(f"train.profile_step={traced} has no effect: the run goes on after step {step}.")
    return notices


def _derived(config: Config, given: str, value: int) -> Config:
    """A run's own config has both keys, and they agree."""
    values, name = config.flat(), STANDS_FOR[given]
    if value > MOST_STEPS:
        raise ConfigError(f"{given}={values[given]} means {value:,} steps, and a run has at most {MOST_STEPS:,}.")
    if not isinstance(values[name], Unset) and values[name] != value:
        raise ConfigError(f"{given}={values[given]} means {name}={value}, but that is {values[name]}. Leave one out.")
    return config.with_keys({name: value})
