"""Users' models, losses, optimizers and callbacks, of the kinds that the examples do not show. Some are faulty."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from examples.own_model import ConvMoE
from raymoe import AuxLoss, Callback, Loss, MoE, cond


def named(name, **arguments):
    return {"_target_": f"{__name__}.{name}", **arguments}


class Plain(nn.Module):
    """No blocks, a tied head, one MoE that is called twice, and a further loss."""

    def __init__(self, vocab, width=8, fault=None):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab, width), nn.Linear(width, vocab)
        self.head.weight = self.embedding.weight
        self.moe, self.aux_loss, self.fault = MoE(width, 6, 4, 2, bias_rate=0.01), AuxLoss(), fault

    def forward(self, inputs, padding):
        x = self.embedding(inputs) / 4
        x = x + self.moe(x, None if self.fault == "routes pads" else padding)[0]
        x = x + self.moe(x.detach() if self.fault == "detached" else x, padding)[0]
        x = x - x.mean(0) / 2 if self.fault == "mixes rows" else x
        self.aux_loss(0.1 * (x if padding is None else x[~padding]).square().sum())
        return self.head(x).flatten(0, 1) if self.fault == "flat" else self.head(x)


class Branching(ConvMoE):
    """`cond` probes the branch that it does not take, whose MoE must not be counted."""

    def forward(self, inputs, padding=None):
        x = self.embedding(inputs)
        return self.head(cond(True, lambda: self.blocks[0](x, padding), lambda: self.blocks[1](x, padding)))


def on_meta(vocab, width, layers, moe, capacity):
    with torch.device("meta"):
        return ConvMoE(vocab, width, layers, moe, capacity)


def unset(vocab):
    with torch.device("meta"):
        model = Plain(vocab)
        model.head, model.scale = nn.Linear(8, vocab), nn.Parameter(torch.ones(8))
    return model


def frozen(vocab, width, layers, moe, capacity, up_to_axes=1):
    model = ConvMoE(vocab, width, layers, moe, capacity)
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.dim() > up_to_axes)
    return model


def coupled(vocab, stream):
    return Plain(vocab)


def no_module():
    return "a model"


class WeightedRows:
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return {"input_ids": [(index * place) % 300 for place in range(3 + index % 9)], "weight": 1.0 + index % 3}


class Weighted(Loss):
    """A mean over rows, by the weights that the dataset gives them."""

    def count(self, batch):
        return batch.extras["weight"].sum().item()

    def forward(self, output, batch):
        losses = F.cross_entropy(output.logits.transpose(1, 2), batch.targets, reduction="none") * batch.scored
        return (losses.sum(1) / batch.scored.sum(1) * batch.extras["weight"]).sum()


class Faulty(Loss):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        if fault == "learns":
            self.scale = nn.Parameter(torch.ones(1))

    def forward(self, output, batch):
        loss = super().forward(output, batch)
        results = {
            "mean": loss / batch.scored_tokens,
            "vector": loss[None],
            "our metric": (loss, {"lr": loss}),
            "half backward": (loss + loss.detach()) / 2,
        }
        return results[self.fault]


class Trust(torch.optim.Optimizer):
    """As LARS, it scales each matrix's update by its norms. With `coupled`, by those of all the parameters."""

    def __init__(self, groups, coupled=False, remember=0):
        super().__init__(groups, {"lr": 1.0})
        self.coupled, self.remember = coupled, remember

    @torch.no_grad()
    def step(self):
        total = sum(each.grad.square().sum() for group in self.param_groups for each in group["params"]).sqrt()
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            for each in group["params"]:
                state = self.state[each]
                state["mean"] = 0.5 * state.get("mean", 0) + (total if self.coupled else each.grad.norm())
                state["steps"] = state.get("steps", 0) + 1 if not self.remember else [self.remember]
                each.sub_(each.grad / (state["mean"] + 1e-3) / group["calls"], alpha=group["lr"])


class Recorder(Callback):
    """Notes each call in a file, and on the last worker alone asks to stop."""

    def __init__(self, file, stop_at=None):
        self.file, self.stop_at = file, stop_at

    def note(self, state, *words):
        with open(f"{self.file}{state.layout.rank}", "a") as stream:
            print(state.step, *words, file=stream)

    def on_step(self, state):
        self.note(state, "step", state.metrics["loss"])
        state.log("twice", 2 * state.step)
        if state.step == self.stop_at and (not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1):
            state.stop()

    def on_validation(self, state):
        self.note(state, "validation", state.metrics["val_loss"])

    def on_save(self, state, folder):
        with open(f"{folder}/manifest.json"):
            self.note(state, "save")


class SaveRecorder(Callback):
    def __init__(self, file):
        self.file = file

    def on_save(self, state, folder):
        with open(self.file, "a") as stream:
            print(state.metrics["loss"], file=stream)


class OtherHook(Callback):
    def on_step_end(self, state):
        state.stop()


class KeepsATensor(Callback):
    def state_dict(self):
        return {"best": torch.zeros(1)}
