"""A `transformers` MoE on raymoe's kernels, in `transformers.Trainer`, on one process. It needs `accelerate`.

python examples/transformers_trainer.py ibm-granite/granite-3.1-1b-a400m-instruct input.txt tuned
"""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers

import raymoe

LENGTH = 64


class BalancingTrainer(transformers.Trainer):
    def compute_loss(self, model: Any, inputs: Any, return_outputs: bool = False, **options: Any) -> Any:
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
        if model.training:
            loss = loss + raymoe.aux_loss(model) / self.current_gradient_accumulation_steps
        return (loss, outputs) if return_outputs else loss


class Rebalancing(transformers.TrainerCallback):
    def on_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        raymoe.rebalance(model, raymoe.Layout())


def fit(source: str, text: str, folder: str, steps: int = 20, lr: float = 5e-5) -> list[float]:
    # Trainer's own loading would skip the experts of most families, whose names on disk differ from those in memory.
    last = transformers.trainer_utils.get_last_checkpoint(folder) if Path(folder).is_dir() else None
    model = transformers.AutoModelForCausalLM.from_pretrained(last or source, dtype="float32")
    model = raymoe.parallelize(model, raymoe.Layout())
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = torch.tensor(tokenizer(Path(text).read_text(encoding="utf-8-sig"))["input_ids"])
    rows = [{"input_ids": row, "labels": row} for row in ids.unfold(0, LENGTH, LENGTH)]
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, learning_rate=lr, logging_steps=1, save_steps=max(steps // 2, 1), report_to="none"
    )
    trainer = BalancingTrainer(
        model,
        arguments,
        transformers.default_data_collator,
        train_dataset=rows,
        processing_class=tokenizer,
        callbacks=[Rebalancing()],
    )
    trainer.train(resume_from_checkpoint=last)
    trainer.save_model()
    return [record["loss"] for record in trainer.state.log_history if "loss" in record]


if __name__ == "__main__":
    fit(*sys.argv[1:4])
