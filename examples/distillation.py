"""A loss of your own: the student learns from a frozen teacher, which is an earlier run, and from the text.

launch train run.dir=runs/teacher
launch train model.layers=2 train.loss._target_=examples.distillation.Distillation train.loss.teacher=runs/teacher
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from raymoe import Loss, MicroBatch, ModelOutput
from raymoe.inference import load_model


class Distillation(Loss):
    def __init__(self, teacher: str, weight: float = 0.5, temperature: float = 2.0) -> None:
        super().__init__()
        self.teacher = load_model(teacher, device=torch.device("cpu")).model.requires_grad_(False)
        self.weight, self.temperature = weight, temperature

    def forward(self, output: ModelOutput, batch: MicroBatch) -> tuple[Tensor, dict[str, Tensor]]:
        with torch.no_grad():
            taught = self.teacher(batch.inputs, batch.padding, batch.documents)
        student, teacher = (
            F.log_softmax(each.logits[batch.scored] / self.temperature, -1) for each in (output, taught)
        )
        kl = F.kl_div(student, teacher, reduction="sum", log_target=True)
        # The square keeps the gradient's size as the temperature changes (Hinton et al., 2015).
        loss = self.weight * self.temperature**2 * kl + (1 - self.weight) * super().forward(output, batch)
        return loss, {"kl": kl}
