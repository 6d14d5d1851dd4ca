"""What `parallel.spare_experts` gains: on a skewed layer here, and for a published MoE's real loads on many GPUs."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.ours import layer_pass, our_layer
from benchmarks.result import Result, Row, Target, pick
from benchmarks.team import Team
from benchmarks.timing import interleave
from benchmarks.workloads import LayerShape, Options
from raymoe.moe.borrowing import PRICES, plan_loans, with_loans

LOADS = Path(__file__).with_name("granite_loads.json")
SPARE, TOKENS = 2, 8192  # of a GPU in a micro-batch


def run(options: Options) -> Result:
    if options.data and not options.quick:
        _record(options.data)
    whole, rows = options.coarse, []
    for workers, skews in (2, (0.0, 1.0)), (4, (1.0,)):
        shape = LayerShape(whole.tokens // 2, whole.width, whole.experts, whole.hidden, whole.top_k)
        with Team(workers) as team:
            for skew in skews:
                steps = {str(spare): team.build(_pass, shape, skew, spare, options.quick) for spare in (0, SPARE)}
                timings = interleave(steps, turns=options.turns(25 if workers == 2 else 2), warmup=1)
                for spare, step in steps.items():
                    row: Row = {"workers": workers, "load": "skewed" if skew else "even", "spare": int(spare)}
                    row["busiest over mean"] = max(step.results[-1]) / np.mean(step.results[-1])
                    rows.append(row | {"time": timings[spare] if workers == 2 else None})

    def gain(load: str) -> float:
        before, after = (pick(rows, "time", workers=2, load=load, spare=spare).median for spare in (0, SPARE))
        return before / after

    busiest = {
        spare: [row["busiest over mean"] for row in rows if (row["load"], row["spare"]) == ("skewed", spare)]
        for spare in (0, SPARE)
    }
    targets = [
        Target("The busiest worker over the mean, without", min(busiest[0]), "at least", 1.5),
        Target("The busiest worker over the mean, with", max(busiest[SPARE]), "at most", 1.05),
        Target("Speed with a skewed load, on 2 workers", gain("skewed"), "at least", 1.2),
        Target("Speed with an even load", gain("even"), "at least", 0.98),
    ]
    notes = [
        f"Forward and backward of the coarse layer, with {whole.tokens // 2:,} tokens on each worker.",
        f"The replay draws each GPU's routes for {TOKENS:,} tokens from a layer's recorded shares. Its time is that"
        f" of the experts alone, and counts {PRICES['cuda']:,} routes for each loan that a GPU takes part in.",
    ]
    return Result(notes, {"The layer": rows, "Granite's loads, replayed": [_replay(each) for each in (8, 32)]}, targets)


def _pass(shape: LayerShape, skew: float, spare: int, is_tiny: bool) -> Callable[[], int]:
    layer = our_layer(shape, dist.group.WORLD)
    layer.experts.spare, layer.experts.loan_price = spare, 0 if is_tiny else None
    lean = torch.zeros(shape.experts).index_fill_(0, torch.arange(len(layer.experts.ids)), 0.65 * skew)
    layer.router.choose.register_forward_pre_hook(lambda _, given: (given[0] + lean, given[1]))
    once = layer_pass(layer, shape, seed=dist.get_rank())
    return lambda: once() and layer.experts.meter.take()[2]


def _replay(workers: int) -> Row:
    recorded, draw, figures = json.loads(LOADS.read_text()), np.random.default_rng(0), []
    for load in map(np.array, recorded["loads"]):
        counts = draw.multinomial(TOKENS * recorded["top_k"], load / load.sum(), workers)
        loans = plan_loans(counts, SPARE, PRICES["cuda"])
        before, after = (with_loans(counts, each, SPARE).sum((0, 2)) for each in ([], loans))
        parties = [each for loan in loans for each in (loan.borrower, loan.expert * workers // len(load))]
        cost = after + PRICES["cuda"] * np.bincount(np.array(parties, int), minlength=workers)
        figures.append([each.max() / before.mean() for each in (before, after, cost)])
    before, after, cost = np.mean(figures, axis=0).tolist()
    return {"GPUs": workers, "busiest over mean": before, "with 2 spare": after, "predicted speed-up": before / cost}


@torch.no_grad()
def _record(text: Path) -> None:
    import transformers

    from benchmarks.published import SOURCE

    model = transformers.AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(SOURCE)(text.read_text()[:40_000], return_tensors="pt")[
        "input_ids"
    ]
    loads, top_k = [], model.config.num_experts_per_tok
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(
                lambda each, given: loads.append(given[1].flatten().bincount(minlength=each.num_experts).tolist())
            )
    model.model(ids[0, :4096].view(8, 512), use_cache=False)
    about = {"model": SOURCE, "text": f"the first 4,096 tokens of {text.name}", "top_k": top_k}
    LOADS.write_text(json.dumps(about | {"loads": loads}).replace("], ", "],\n") + "\n")
