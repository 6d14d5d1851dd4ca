"""Small random models made by `transformers`, and the comparison of ours with them."""

import json

import torch
import torch.nn.functional as F

from raymoe.config import Config
from raymoe.parallel.mesh import Layout
from raymoe.run.derived_keys import derive_keys
from raymoe.train.parallelize import build_model
from tests.runs import outcome

# No two sizes are equal, so that a transposed or swapped tensor cannot fit.
COMMON = {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": None,
    "eos_token_id": None,
}
EXPERTS = {
    "mixtral": {"num_local_experts": 6, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 12},
    "olmoe": {"num_experts": 6, "num_experts_per_tok": 3},
}
CPU = torch.device("cpu")


def publish(folder, family, dtype=torch.float32, fused=False, shard="1GB", **settings):
    """Saves a model whose every weight matters, norms included."""
    import transformers

    config = transformers.AutoConfig.for_model(family, **(COMMON | EXPERTS.get(family, {}) | settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    scramble(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard, save_original_format=not fused)
    return folder


@torch.no_grad()
def scramble(model):
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.copy_(1 + 0.3 * noise if weight.dim() == 1 else noise * weight.shape[-1] ** -0.5)
    return model


def theirs(folder):
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def configured(folder, keys=()):
    return Config.from_flat(derive_keys({"model.init_from": str(folder), **dict(keys)}))


def ours(folder, keys=()):
    return build_model(configured(folder, keys), Layout(), CPU, torch.float32)


def edit(file, **changes):
    """`...` removes a key."""
    content = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({name: value for name, value in content.items() if value is not ...}))


def sample(vocab):
    ids = torch.randint(vocab, (4, 18), generator=torch.Generator().manual_seed(2))
    return ids[:, :-1], ids[:, 1:]


def their_results(model):
    """The logits, and the gradients of the mean cross-entropy under our names. It shares no code with the loader."""
    inputs, targets = sample(model.config.vocab_size)
    logits = model(inputs).logits
    F.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
    parts = {"embedding.weight": [model.model.embed_tokens.weight], "norm.weight": [model.model.norm.weight]}
    if not model.config.tie_word_embeddings:
        parts["head.weight"] = [model.lm_head.weight]
    for number, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        block = {
            "attention.norm.weight": [layer.input_layernorm.weight],
            "attention.qkv.weight": [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight],
            "attention.out.weight": [attention.o_proj.weight],
            "mlp.norm.weight": [layer.post_attention_layernorm.weight],
        }
        if hasattr(attention, "q_norm"):
            block["attention.q_norm.weight"] = [attention.q_norm.weight]
            block["attention.k_norm.weight"] = [attention.k_norm.weight]
        if hasattr(mlp, "experts"):
            block["mlp.moe.router.weight"] = [mlp.gate.weight]
            block["mlp.moe.experts.w_in"] = [mlp.experts.gate_up_proj]
            block["mlp.moe.experts.w_out"] = [mlp.experts.down_proj]
        else:
            block["mlp.up.weight"] = [mlp.gate_proj.weight, mlp.up_proj.weight]
            block["mlp.out.weight"] = [mlp.down_proj.weight]
        parts |= {f"blocks.{number}.{name}": weights for name, weights in block.items()}
    return logits.detach(), {name: torch.cat([weight.grad for weight in weights]) for name, weights in parts.items()}


def our_results(model):
    inputs, targets = sample(model.config.vocab)
    (outcome(model, inputs, targets=targets).loss / targets.numel()).backward()
    with torch.no_grad():
        return model(inputs).logits, {name: weight.grad for name, weight in model.named_parameters()}


def assert_same(results, expected):
    """Logits within 1e-5. Gradients too, and also within 1e-4 of their own size, since many are small."""
    (logits, gradients), (their_logits, their_gradients) = results, expected
    torch.testing.assert_close(logits, their_logits, rtol=0, atol=1e-5)
    assert gradients.keys() == their_gradients.keys()
    for name, gradient in their_gradients.items():
        error, size = (gradients[name] - gradient).abs().max(), gradient.abs().max()
        assert size > 0 and error <= min(1e-5, 1e-4 * size), f"{name}: off by {error} of {size}"


def word_tokenizer(folder, size):
    """`<s>` is 1 and opens each text, and `</s>` is 2."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    known = ["<unk>", "<s>", "</s>", "the", "king", "rides", "north", "and", "his", "sister", "sails", "a", "ship"]
    words = [*known, *(f"w{number}" for number in range(len(known), size))]
    tokenizer = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<unk>"))
    tokenizer.add_special_tokens(known[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    return folder
