import pytest
import transformers

from raymoe.config import ConfigError
from raymoe.data.tokenizer import load_tokenizer
from raymoe.run.derived_keys import derive_keys
from raymoe.run.saved import read_run
from tests.data import samples
from tests.inference.trained import train_run

NEW = ["<think>", "</think>"]


@pytest.mark.parametrize("kind", samples.TOKENIZERS)
def test_new_tokens_take_the_next_ids_and_match_where_other_special_tokens_do_not(tokenizer_folders, tmp_path, kind):
    plain, grown = load_tokenizer(tokenizer_folders[kind]), load_tokenizer(tokenizer_folders[kind], False, NEW)
    ids = grown.encode("the<think>ship</s>")
    assert grown.vocab == plain.vocab + 2 and plain.vocab in ids and grown.eos not in ids
    grown.save(tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.convert_tokens_to_ids(NEW) == [plain.vocab, plain.vocab + 1]
    assert load_tokenizer(str(tmp_path), True, NEW).digest == grown.digest


def test_a_run_on_bytes_grows_and_keeps_its_tokens(tmp_path):
    (tmp_path / "a.txt").write_text("a<think>b" * 200)
    train_run(tmp_path / "run", tmp_path / "a.txt", {"data.new_tokens": NEW, "train.steps": 1})
    saved = read_run(tmp_path / "run")
    assert saved.config.model.vocab == 258 and samples.cached_documents(saved.corpus())[0][:3] == [97, 256, 98]
    assert saved.tokenizer().decode([257]) == "</think>"
    with pytest.raises(ConfigError, match=r"data\.new_tokens"):
        train_run(tmp_path / "run", tmp_path / "a.txt", {"data.new_tokens": NEW[::-1]})


@pytest.mark.parametrize(("rows", "grown"), [(300, 302), (320, 320)])
def test_a_sources_vocabulary_grows_only_if_it_has_no_spare_rows(tmp_path, rows, grown):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.LlamaConfig(vocab_size=rows, **sizes).save_pretrained(tmp_path)
    keys = {"model.init_from": samples.save_tokenizer("byte-level", tmp_path), "data.new_tokens": NEW}
    derived = derive_keys(keys)
    assert derived["model.vocab"] == grown and derive_keys(derived) == derived
    with pytest.raises(ConfigError, match=f"model.vocab=400.* need {grown}"):
        derive_keys(keys | {"model.vocab": 400})
