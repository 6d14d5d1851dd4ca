"""Compares the gradients that training uses with finite differences and with the single-process reference."""

import re
import tempfile
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from raymoe.config import Config, ModelConfig
from raymoe.data import Corpus
from raymoe.hf.published import describe
from raymoe.hf.source import CONFIG, KeptSource, Source
from raymoe.run.derived_keys import derive_keys
from raymoe.run.keys import resolve_auto
from raymoe.testing.diagnosis import SUSPECTS, likely_causes, symptom
from raymoe.testing.findings import DELTAS, TRUNCATION, Comparison, Findings, Group, resolution
from raymoe.testing.shrink import shrink
from raymoe.testing.trial import Trial, trial_corpus
from raymoe.train.parallelize import check_model_keys

DIRECTIONS = 2
AXES = ("expert", "context", "pipeline")
WIDENING = ("parallel.context", "parallel.pipeline")  # without one, more workers read rows
AMPLIFICATION = 256  # of the stream's rounding, on its way into a gradient

# By a part of the parameter's name. The first match counts.
GROUPS = {
    "norm.": "norms",
    "embedding.": "embedding",
    ".attention.": "attention",
    ".gate.": "depth gate",
    ".router.": "router",
    ".shared.": "shared experts",
    ".experts.": "experts",
    ".mlp.": "dense MLP",
    "head.": "head",
}
# For `transformers`' names, by a pattern. Whatever else a block has counts as its attention.
THEIR_GROUPS = {
    r"\.experts\.": "experts",
    r"norm\w*\.(weight|bias)": "norms",
    r"^(?!.*\.\d+\.).*head\.": "head",
    r"^(?!.*\.\d+\.)": "embedding",
    r"shared": "shared experts",
    r"\.(router|gate)\.": "router",
    r"\.(mlp|feed_forward)\.": "dense MLP",
    r"": "attention",
}


def check_gradients(config: Config, device: torch.device | str = "cpu") -> Findings:
    """Checks the shrunken config. With several workers, each calls this in the default process group."""
    check_model_keys(config)
    if config.model.init_from:  # of which only config.json is read
        untokenised = {"data.tokenizer": "bytes", "data.new_tokens": None, "model.vocab": ModelConfig.vocab}
        config = resolve_auto(Config.from_flat(derive_keys(config.flat() | untokenised)), None)
    config, device = shrink(config), torch.device(device)
    with tempfile.TemporaryDirectory(prefix="raymoe-gradcheck-") as folder:
        corpus = trial_corpus(config, Path(folder))
        trial = Trial(
            config,
            corpus,
            device,
            source=None if config.model.implementation != "transformers" else _small_source(config),
        )
        versus = AgainstReference(trial)
        # The reference has no dropout or noise, so only finite differences see the gradient with them.
        gradient = trial.real(randomness=True)[1] if config.model.is_random or config.own_code() else versus.gradient
        groups = [_check_group(name, mask, gradient, trial, versus) for name, mask in versus.masks.items()]
        findings = Findings(trial.coverage, versus.losses, groups)
        if findings.failed:
            cures = [] if versus.agrees() else _cures(trial, corpus, device)
            findings.causes.extend(likely_causes(findings, config, cures, versus.last_wrong_parameter()))
    return findings


def _small_source(config: Config) -> KeptSource:
    from raymoe.hf.shrink import shrink_config

    source, model = Source(config.model.init_from or ""), config.model
    written = shrink_config(source.config(), model.moe.experts, model.moe.top_k, model.vocab, config.parallel)
    return KeptSource({"name": source.name, "files": {CONFIG: written}, "published": asdict(describe(source))})


class AgainstReference:
    """A trial's real losses and gradient beside the reference's."""

    def __init__(self, trial: Trial) -> None:
        self._named, self._tolerance = trial.whole.named, AMPLIFICATION * resolution(trial.config)
        losses, self.gradient, self.spread = trial.real(randomness=False)
        wanted, self.parts = trial.reference()
        self.loss, self.wanted = float(wanted.abs().sum()), self.parts.sum(0)
        task, auxiliary = ((losses - wanted).abs() / self.loss).tolist()
        self.losses = {
            "task loss": Comparison(task, self._tolerance),
            "auxiliary loss": Comparison(auxiliary, self._tolerance),
        }
        self._errors = (self.gradient - self.wanted).abs() + self.spread
        self._group_of = _their_group_of if trial.source else _group_of
        self.masks: dict[str, Tensor] = {}
        self._trained = [name for name, each in trial.all_stages.named_parameters() if each.requires_grad]
        for name in self._trained:
            mask = self.masks.setdefault(self._group_of(name), torch.zeros_like(self.wanted, dtype=torch.bool))
            self._named(mask)[name].fill_(True)

    def compare(self, mask: Tensor) -> Comparison:
        return Comparison(float(self._errors[mask].norm() / self.wanted[mask].norm()), self._tolerance)

    def agrees(self) -> bool:
        return all(each.agrees for each in [*self.losses.values(), *map(self.compare, self.masks.values())])

    def last_wrong_parameter(self) -> str | None:
        """The one nearest to the loss. Backward carries a fault from there to those before it."""
        for name, errors in reversed(self._named(self._errors).items()):
            if (
                name in self._trained
                and not errors.norm() <= self._tolerance * self.wanted[self.masks[self._group_of(name)]].norm()
            ):
                return name
        return None


def _group_of(parameter: str) -> str:
    module = re.sub(r"^blocks\.\d+\.", "", parameter).rpartition(".")[0]
    return next((group for part, group in GROUPS.items() if part in parameter), module or parameter)


def _their_group_of(parameter: str) -> str:
    return next(group for pattern, group in THEIR_GROUPS.items() if re.search(pattern, parameter))


def _check_group(name: str, mask: Tensor, gradient: Tensor, trial: Trial, versus: AgainstReference) -> Group:
    # Along a direction of unit normal entries, a slope is about the gradient's norm, and a miss about the error's.
    directions = [trial.random_like(gradient) * mask for _ in range(DIRECTIONS)]
    size = versus.wanted[mask].norm()  # not the real gradient's, which must not set its own tolerance
    for delta in DELTAS:
        misses = torch.stack([gradient[mask] @ each[mask] - trial.slope(each, delta) for each in directions])
        rounding = resolution(trial.config) * versus.loss / delta
        differences = Comparison(float(misses.abs().max() / size), float(rounding / size + TRUNCATION))
        if differences.agrees or not trial.source:  # a recurrence may curve so sharply that it needs a shorter step
            break
    reference = versus.compare(mask)
    found = symptom(differences, reference, versus.gradient[mask], versus.spread[mask], *versus.parts[:, mask])
    return Group(name, int(mask.sum()), float(gradient[mask].norm()), differences, reference, found)


def _cures(trial: Trial, corpus: Corpus, device: torch.device) -> list[str]:
    """Turns each option off in turn, and returns those without which the mismatch is gone."""
    cures, values = [], trial.config.flat()
    for key, suspect in SUSPECTS.items():
        would_leak = key == "data.packing" and trial.source and trial.config.data.isolate_documents
        if values[key] != suspect.off[key] and not would_leak:
            rows = {"train.global_batch": trial.config.train.global_batch * values[key]} if key in WIDENING else {}
            control = shrink(Config.from_flat(values | suspect.off | rows))
            same = all(getattr(control.parallel, axis) == getattr(trial.layout, axis) for axis in AXES)
            layout = trial.layout if same else None
            if AgainstReference(Trial(control, corpus, device, layout, trial.source)).agrees():
                cures.append(key)
    return cures
