"""A published dense model, upcycled, trained on two workers, exported, and writing text in `transformers`."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.result import Result, Target
from benchmarks.workloads import Keys, Options, random_text
from raymoe.config import Config
from raymoe.config.sizes import sizes
from raymoe.data import Batch, validation_order
from raymoe.data.tokenizer import load_tokenizer
from raymoe.inference import load_model
from raymoe.parallel.mesh import Layout
from raymoe.run.derived_keys import derive_keys
from raymoe.run.saved import read_run
from raymoe.train.parallelize import build_model

SOURCE = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "KING HENRY:\nWhat news, my lord, from"
KEYS = {
    "model.moe.experts": 4,
    "model.seq_len": 64,
    "cluster.workers": 2,
    "cluster.device": "cpu",
    "parallel.expert": 2,
    "train.global_batch": 4,
    "train.log_every": 1,
    "optim.warmup": 2,
    "eval.sequences": 8,
    "wandb.mode": "disabled",
}
CPU = torch.device("cpu")


def run(options: Options) -> Result:
    source = _tiny_source(options.scratch / "dense") if options.quick else SOURCE
    text = options.data or (random_text(options.scratch, megabytes=1) if options.quick else None)
    run_dir, exported = options.scratch / "run", options.scratch / "exported"
    keys: Keys = {"model.init_from": source, **KEYS, "train.steps": 2 if options.quick else options.steps or 10}
    config = Config.from_flat(derive_keys(keys))
    prompt = torch.tensor([load_tokenizer(source).encode(PROMPT)])

    dense = _published(source)
    with torch.no_grad():
        logits = dense(prompt).logits
        at_start = _gap(build_model(config, Layout(), CPU, torch.float32)(prompt).logits, logits)
        rounding = _gap(_published(source, attn_implementation="eager")(prompt).logits, logits)

    _launch("train", "optim=finetune", *_arguments(keys | {"run.dir": run_dir, "data.path": text or "null"}))
    _launch("export", f"run.dir={run_dir}", f"to={exported}", "precision=fp32")

    trained, moe = load_model(str(run_dir), device=CPU), _published(exported)
    rows = trained.held_out(trained.saved.corpus())
    with torch.no_grad():
        at_end = _gap(trained.model(prompt).logits, moe(prompt).logits)
    batch = rows.take(validation_order(len(rows), config.eval.sequences))
    models = [
        {"model": type(model).__name__, "val_loss": _loss(model, batch), "text": repr(_continuation(model, folder))}
        for model, folder in ((dense, source), (moe, exported))
    ]
    gaps = [
        {"logits of": "the MoE at step 0, against the dense model", "largest difference": f"{at_start:.1e}"},
        {"logits of": "the export, against the trained MoE", "largest difference": f"{at_end:.1e}"},
        {"logits of": "the dense model's two attention kernels", "largest difference": f"{rounding:.1e}"},
    ]
    largest, val_loss = logits.abs().max().item(), read_run(str(run_dir)).records()[-1]["val_loss"]
    corpus = Path(text).name if text else "the default text"
    notes = [
        f"`launch train optim=finetune {' '.join(_arguments(keys))}` on {corpus}"
        f" makes {sizes(config.model).total:,} parameters, and ends at a val_loss of {val_loss:.4f}. The tables are"
        f" from `transformers`, in fp32. The largest logit is {largest:.1f}, and the text greedily follows {PROMPT!r}."
    ]
    targets = [
        Target("Logit difference at step 0, over the largest logit", 1e6 * at_start / largest, "at most", 10, " ppm"),
        Target("Logit difference of the export, over the largest logit", 1e6 * at_end / largest, "at most", 10, " ppm"),
    ]
    return Result(notes, {"Agreement": gaps, "Before and after": models}, targets)


def _published(name: str | Path, **options: Any) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **options)


def _gap(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    return (ours - theirs).abs().max().item()


@torch.no_grad()
def _loss(model: Any, batch: Batch) -> float:
    inputs, targets, real = (torch.from_numpy(array) for array in (batch.inputs, batch.targets, ~batch.padding))
    return torch.nn.functional.cross_entropy(model(inputs).logits[real], targets[real]).item()


def _continuation(model: Any, folder: str | Path) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=24, do_sample=False)
    return tokenizer.decode(written[0, prompt["input_ids"].shape[1] :])


def _tiny_source(folder: Path) -> str:
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **shape)).save_pretrained(folder)
    load_tokenizer("bytes").save(folder)
    return str(folder)


def _arguments(keys: Keys) -> list[str]:
    return [f"{name}={value}" for name, value in keys.items()]


def _launch(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "raymoe_launch", *arguments], check=True)
