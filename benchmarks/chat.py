"""A published MoE learns made-up answers from chats, by LoRA on 2 Ray workers, and gives them in `transformers`."""

import json
from pathlib import Path

import torch
import transformers

from benchmarks.published import SOURCE, launch
from benchmarks.result import Result, Target
from benchmarks.workloads import Options

TAUGHT = {
    "Who keeps the lighthouse of Varrowmere?": "Odalys Quenneville keeps it.",
    "What colour is the ferry to Tessaly Sound?": "It is painted saffron, with green stripes.",
    "How many bells hang in the tower of Brindlecote?": "Nineteen bells hang there.",
    "What do the bakers of Hollowfen sell on Mondays?": "They sell only plum dumplings.",
}
KEYS = {"model.init_from": SOURCE, "lora.rank": 8, "optim.lr": 1e-3, "optim.warmup": 2, "train.global_batch": 4}
KEYS |= {"cluster.workers": 2, "parallel.expert": 2, "cluster.device": "cpu", "wandb.mode": "disabled"}


def run(options: Options) -> Result:
    data, folder, exported = (options.scratch / name for name in ("chats.jsonl", "run", "exported"))
    turns = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in TAUGHT.items()]
    data.write_text("".join(json.dumps({"messages": each}) + "\n" for each in 5 * turns))
    arguments = [f"{name}={value}" for name, value in (KEYS | {"train.steps": options.steps or 20}).items()]
    commands = [
        launch("train", *arguments, f"data.path={data}", f"run.dir={folder}"),
        launch("export", f"run.dir={folder}", f"to={exported}"),
    ]
    rows = [{"question": q, "answer": a, "as taught": a == TAUGHT[q]} for q, a in _answers(exported).items()]
    right = Target("Answers as taught", sum(row["as taught"] for row in rows), "at least", len(TAUGHT), "")
    return Result([f"`launch train {' '.join(arguments)}`"], {"Commands": commands, "In transformers": rows}, [right])


def _answers(folder: Path) -> dict[str, str]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, answers = transformers.AutoTokenizer.from_pretrained(folder), {}
    for question in TAUGHT:
        chat = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        written = model.generate(**prompt, max_new_tokens=32, do_sample=False)[0, prompt["input_ids"].shape[1] :]
        answers[question] = tokenizer.decode(written, skip_special_tokens=True)
    return answers
