"""`raymoe.parallelize` on a `transformers` model, in the user's own trainer."""

import copy
import pickle
import shutil

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import raymoe
from benchmarks.families import tensors_in
from benchmarks.tiny_families import unmodified
from examples import transformers_torchrun, transformers_trainer
from examples.own_model import ConvMoE
from raymoe.config import ConfigError, MoEConfig
from raymoe.data.tokenizer import ByteTokenizer
from raymoe.model.interface import moe_layers

IDS = torch.randint(256, (4, 12), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(12) >= torch.tensor([[0], [3], [7], [0]])).long()  # pads on the left


def parallelized(source, **options):
    return raymoe.parallelize(transformers.AutoModelForCausalLM.from_pretrained(source), raymoe.Layout(), **options)


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}


def test_the_model_is_called_generates_and_is_saved_as_before(tiny, tmp_path):
    ours, theirs = parallelized(tiny("gpt_oss")), unmodified(tiny("gpt_oss"))
    labels = IDS.masked_fill(MASK.roll(1, 1) * MASK == 0, -100)
    for model in ours, theirs:
        model(IDS, attention_mask=MASK, labels=labels).loss.backward()
    assert_close(gradients(ours), gradients(theirs), rtol=1e-4, atol=1e-6)
    twin, sampled = copy.deepcopy(ours), {"attention_mask": MASK, "max_new_tokens": 4, "do_sample": False}
    ours.save_pretrained(tmp_path)
    torch.nn.init.zeros_(ours.model.layers[0].mlp.router.weight)
    assert torch.equal(twin.generate(IDS, **sampled), theirs.generate(IDS, **sampled))
    assert_close(tensors_in(tmp_path), tensors_in(tiny("gpt_oss")), rtol=0, atol=0)


def test_the_auxiliary_loss_of_one_row_and_layer_is_that_of_transformers(tiny):
    model = parallelized(tiny("mixtral", router_aux_loss_coef=0.02))
    logits = model(IDS[1:2], attention_mask=MASK[1:2], output_router_logits=True).router_logits
    each = [
        transformers.models.mixtral.modeling_mixtral.load_balancing_loss_func((at,), 8, 2, MASK[1:2]) for at in logits
    ]
    assert_close(raymoe.aux_loss(model), 0.02 * torch.stack(each).mean())


def test_recomputation_replaces_neither_the_auxiliary_loss_nor_an_earlier_calls_pads(tiny):
    plain, rerun = (parallelized(tiny("deepseek_v3"), balance_weight=0.1).train() for _ in range(2))
    rerun.gradient_checkpointing_enable()
    for model in plain, rerun:
        first = model(IDS, attention_mask=MASK, use_cache=False).logits[:, -1].square().mean() + raymoe.aux_loss(model)
        second = model(IDS[:2, :5], use_cache=False).logits.square().mean() + (newest := raymoe.aux_loss(model))
        (first + second).backward()
        assert torch.equal(raymoe.aux_loss(model), newest)
        raymoe.rebalance(model, raymoe.Layout())
    assert_close(gradients(rerun), gradients(plain))
    assert_close(rerun.state_dict(), plain.state_dict(), rtol=0, atol=0)
    rerun.gradient_checkpointing_enable({"use_reentrant": True})
    rerun(IDS, use_cache=False)
    with pytest.raises(ConfigError, match="use_reentrant=False"):
        raymoe.aux_loss(rerun)


def test_a_bias_moves_in_fp32_though_the_model_is_cast(tiny):
    model = parallelized(tiny("ernie4_5_moe"), bias_rate=1e-5).bfloat16().train()
    name, before = next((name, each.float()) for name, each in model.named_parameters() if "correction" in name)
    model(IDS)
    raymoe.rebalance(model, raymoe.Layout())
    moved = (model.get_parameter(name) - before).abs()
    assert_close(moved[moved > 0], torch.full_like(moved, 1e-5)[moved > 0], rtol=0.01, atol=0)
    assert moved.any() and model(IDS).logits.isfinite().all()


def test_the_same_calls_serve_a_model_of_our_layers():
    model = raymoe.parallelize(ConvMoE(256, 8, 1, MoEConfig(4, 6, bias_rate=0.5), None), raymoe.Layout())
    moe, seen = model.blocks[0].moe, []
    moe.register_forward_hook(lambda *call: seen.append(call[2]))
    model(IDS)
    raymoe.rebalance(model, raymoe.Layout())
    assert_close(raymoe.aux_loss(model), seen[0][1])
    assert_close(moe.router.balance_bias, 0.5 * (24 - seen[0][2].load).sign())


def test_misuse_is_named(tiny):
    with pytest.raises(ConfigError, match="parallelized already"):
        raymoe.parallelize(parallelized(tiny("gpt_oss")), raymoe.Layout())
    with pytest.raises(ConfigError, match="has no routing bias"):
        parallelized(tiny("gpt_oss"), bias_rate=0.1)
    with pytest.raises(ConfigError, match=r"raymoe.parallelize first"):
        raymoe.aux_loss(unmodified(tiny("gpt_oss")))
    dense = transformers.AutoConfig.for_model("gpt2", n_layer=1, n_embd=8, n_head=2, vocab_size=9)
    with pytest.raises(ConfigError, match="no routed experts"):
        raymoe.parallelize(transformers.AutoModelForCausalLM.from_config(dense), raymoe.Layout())


def test_what_would_go_round_our_experts_is_refused(tiny, tmp_path):
    source, attention = tiny("deepseek_v3"), peft.LoraConfig(target_modules=["o_proj"])
    with pytest.raises(ConfigError, match="Parallelize that first"):
        raymoe.parallelize(peft.get_peft_model(unmodified(source), attention), raymoe.Layout())
    assert peft.get_peft_model(parallelized(source), attention)(IDS).logits.requires_grad
    with pytest.raises(ConfigError, match="PEFT cannot adapt"):
        peft.get_peft_model(parallelized(source), peft.LoraConfig(target_parameters=["experts.down_proj"]))(IDS)
    places = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    options = {"device_map": places | {"model.layers": "disk"}, "offload_folder": tmp_path}
    with pytest.raises(ConfigError, match="no device_map"):
        raymoe.parallelize(
            transformers.AutoModelForCausalLM.from_pretrained(tiny("gpt_oss"), **options), raymoe.Layout()
        )


def test_the_pads_of_a_multimodal_model_are_not_routed(tiny):
    model, seen = raymoe.parallelize(unmodified(tiny("gemma4")), raymoe.Layout()), []
    next(iter(moe_layers(model))).register_forward_hook(lambda *call: seen.append(call[2][2].tokens))
    model(input_ids=IDS % 100, attention_mask=MASK)
    assert seen == [MASK.sum()]


def test_the_model_can_be_pickled(tiny):
    model = parallelized(tiny("gpt_oss"))
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, model(IDS).logits)


def saved_by_all(source, folder, expert, shard):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    raymoe.parallelize(model, raymoe.Layout(expert), shard=shard)
    with pytest.raises(ConfigError, match=r"Call raymoe.save_pretrained"):
        model.save_pretrained(folder)
    with torch.no_grad():
        logits = model(IDS).logits
    raymoe.save_pretrained(model, folder)
    with pytest.raises(ConfigError, match="already holds"):
        raymoe.save_pretrained(model, folder)
    return logits


@pytest.mark.parametrize(
    ("family", "expert", "shard"), [("mixtral", 2, False), ("granitemoe", 2, True), ("dbrx", 1, True)]
)
def test_all_workers_together_save_all_the_experts_and_none_saves_a_part(
    family, expert, shard, tiny, workers, tmp_path
):
    logits = workers(2).run(saved_by_all, tiny(family), tmp_path / "out", expert, shard)
    assert_close(tensors_in(tmp_path / "out"), tensors_in(tiny(family)), rtol=0, atol=0)
    assert_close(logits, [unmodified(tmp_path / "out")(IDS).logits] * 2, rtol=0, atol=1e-4)


@pytest.fixture
def with_tokenizer(tiny, tmp_path):
    source = shutil.copytree(tiny("deepseek_v3", aux_loss_alpha=0.01), tmp_path / "source")
    ByteTokenizer().save(source)
    return str(source)


def assert_learned(curve, source, folder):
    before, after = unmodified(source).state_dict(), unmodified(folder).state_dict()
    assert curve[-1] < curve[0] - 0.5 and not any(torch.equal(after[name], each) for name, each in before.items())


def test_the_torchrun_example_gives_one_curve_on_one_worker_and_on_two(with_tokenizer, text, workers, tmp_path):
    alone = transformers_torchrun.fit(with_tokenizer, text, tmp_path / "alone", 6, 3e-3)
    for curve in workers(2).run(transformers_torchrun.fit, with_tokenizer, text, tmp_path / "two", 6, 3e-3):
        assert curve == pytest.approx(alone, rel=1e-4)
    assert_learned(alone, with_tokenizer, tmp_path / "two")


@pytest.mark.slow
def test_the_trainer_example_learns_and_moves_the_biases(with_tokenizer, text, tmp_path):
    curve = transformers_trainer.fit(with_tokenizer, text, str(tmp_path / "out"), 8, 1e-2)
    assert_learned(curve, with_tokenizer, tmp_path / "out")
    unbroken = tensors_in(tmp_path / "out")
    shutil.rmtree(tmp_path / "out/checkpoint-8")
    transformers_trainer.fit(with_tokenizer, text, str(tmp_path / "out"), 8, 1e-2)
    assert_close(tensors_in(tmp_path / "out"), unbroken)
