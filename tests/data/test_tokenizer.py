import functools
import json
import pickle
import random
import shutil

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from raymoe.config import ConfigError
from raymoe.data import text, tokenizing
from raymoe.data.tokenizer import load_tokenizer
from tests.data import samples

EOS = 2


@pytest.fixture
def folder(tokenizer_folders, tmp_path):
    return shutil.copytree(tokenizer_folders["byte-level"], tmp_path / "tokenizer")


@pytest.mark.parametrize("segment", [200, 8192])
@pytest.mark.parametrize("kind", samples.TOKENIZERS)
def test_documents_have_the_ids_of_transformers_and_one_eos(corpus_of, tokenizer_folders, monkeypatch, kind, segment):
    for module, name, value in [(tokenizing, "SEGMENT", segment), (tokenizing, "BATCH", 500), (text, "CHUNK", 37)]:
        monkeypatch.setattr(module, name, value)
    texts, theirs = samples.sentences(30, seed=1, longest=200), AutoTokenizer.from_pretrained(tokenizer_folders[kind])
    expected = [theirs(each).input_ids + [EOS] * (kind != "unigram") for each in texts]
    ids_of, whole = functools.partial(corpus_of, tokenizer=tokenizer_folders[kind]), "\n\n".join(texts) + "\n"
    assert samples.cached_documents(ids_of(samples.jsonl({"text": each} for each in texts), "a.jsonl")) == expected
    assert samples.cached_documents(ids_of(whole.encode(), documents="paragraph")) == expected
    assert samples.cached_documents(ids_of(whole.encode())) == [theirs(whole).input_ids + [EOS] * (kind != "unigram")]


@pytest.mark.parametrize(("text", "added"), [("hi</s>\n", []), ("hi</s> \n\n", []), ("hi</s>\nho", [EOS])])
def test_an_eos_that_ends_the_text_is_not_added_again(corpus_of, folder, text, added):
    expected = AutoTokenizer.from_pretrained(folder)(text).input_ids + added
    for name, raw in [("a.txt", text.encode()), ("a.jsonl", samples.jsonl([{"text": text}]))]:
        assert samples.cached_documents(corpus_of(raw, name, tokenizer=str(folder), special_tokens=True)) == [expected]


@pytest.mark.parametrize("end", ["。</s>\n\n", "</s>", "<end of the text>", "🙂\n"])
def test_text_with_no_spaces_has_the_ids_of_the_whole(corpus_of, folder, tmp_path, monkeypatch, end):
    monkeypatch.setattr(tokenizing, "SEGMENT", 200)
    monkeypatch.setattr(tokenizing, "SEARCHED_AT_ONCE", 700)
    theirs, rng = AutoTokenizer.from_pretrained(folder), random.Random(0)
    theirs.add_tokens(["<end of the text>"])
    theirs.save_pretrained(folder)
    whole = "".join("".join(rng.choices(["語", "é", "ship"], k=rng.randrange(30))) + end for _ in range(150)) + "語"
    expected, keys = [*theirs(whole).input_ids, EOS], {"tokenizer": str(folder), "special_tokens": True}
    for name, raw in [("a.jsonl", samples.jsonl([{"text": whole}])), ("a.txt", whole.replace("\n", "\r\n").encode())]:
        assert samples.cached_documents(corpus_of(raw, name, **keys)) == [expected]
    tokenizer = load_tokenizer(str(folder), matches_specials=True)
    shares = list(
        tokenizing.split_extent(text.Extent("data.path", tmp_path / "a.txt", 0, len(raw)), 1, "file", tokenizer)
    )
    made = [
        chunk.tokens
        for share in shares
        for chunk in tokenizing.tokenize_here(tokenizing.Job((share,), (), tokenizer, "file"))
    ]
    assert len(shares) > 5 and [id_ for tokens in made for id_ in tokens] == expected


@pytest.mark.parametrize("setting", [{"additional_special_tokens": ["ship"]}, {"pad_token": "<pad>"}])
def test_the_ids_are_those_of_tokenizer_json_where_the_loader_of_transformers_adds_tokens(folder, setting):
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | setting))
    plain = Tokenizer.from_file(str(folder / "tokenizer.json"))
    plain.no_padding()
    plain.save(str(folder / "tokenizer.json"))
    ours, theirs = load_tokenizer(str(folder), matches_specials=True), AutoTokenizer.from_pretrained(folder)
    assert (ours.encode("the ship"), ours.vocab) == (plain.encode("the ship").ids, plain.get_vocab_size())
    assert len(theirs) > ours.vocab, "transformers now follows the file, so its loader may replace ours"


def test_a_cut_inside_a_token_loses_no_text(corpus_of, folder, monkeypatch):
    monkeypatch.setattr(tokenizing, "SEGMENT", 10)
    unbroken = "".join(random.Random(0).choices(["ship", "sails", "語", "🙂"], k=200))
    (ids,) = samples.cached_documents(corpus_of(unbroken.encode(), tokenizer=str(folder)))
    assert load_tokenizer(str(folder)).decode(ids) == unbroken + "</s>"


def test_a_prompt_has_the_ids_that_generation_will_give_it(corpus_of, tokenizer_folders):
    name = tokenizer_folders["prefixed"]
    corpus = corpus_of(samples.pairs([("the ship", " sails")]), "a.jsonl", tokenizer=name, **samples.PAIRS)
    theirs = AutoTokenizer.from_pretrained(name)
    prompt, whole = theirs("the ship").input_ids, theirs("the ship sails").input_ids
    assert prompt == load_tokenizer(name).encode("the ship") and prompt[0] == theirs.bos_token_id
    assert samples.cached_documents(corpus) == [[*whole, EOS]]
    responses = corpus.root / corpus.parts[0].folder / "responses.bin"
    assert responses.read_bytes() == len(prompt).to_bytes(8, "little")


@pytest.mark.parametrize(
    "pair", [("the ship\n", "sails"), ("the ", "ship"), ("the sh", "ip"), ("the", ""), ("", "the")]
)
@pytest.mark.parametrize("kind", ["byte-level", "prefixed"])
def test_a_pair_gains_no_space_where_it_is_joined(corpus_of, tokenizer_folders, kind, pair):
    corpus = corpus_of(samples.pairs([pair]), "a.jsonl", tokenizer=tokenizer_folders[kind], **samples.PAIRS)
    theirs = AutoTokenizer.from_pretrained(tokenizer_folders[kind])
    (ids,) = samples.cached_documents(corpus)
    spell = theirs.convert_ids_to_tokens
    assert "".join(spell(ids)) == "".join(spell([*theirs("".join(pair)).input_ids, EOS]))


@pytest.mark.parametrize("kind", samples.TOKENIZERS)
def test_a_template_has_the_ids_of_transformers_when_asked_and_a_notice_when_not(
    corpus_of, tokenizer_folders, kind, capsys
):
    name, (prompt, response) = tokenizer_folders[kind], ("<s>the ship</s><s>", "sails north</s>")
    raw, theirs = samples.pairs([(prompt, response)]), AutoTokenizer.from_pretrained(name)
    for _ in ("built", "cached"):
        corpus_of(raw, "a.jsonl", tokenizer=name, **samples.PAIRS)
        assert "set data.special_tokens=true" in capsys.readouterr().err
    corpus = corpus_of(raw, "a.jsonl", tokenizer=name, special_tokens=True, **samples.PAIRS)
    assert samples.cached_documents(corpus) == [theirs(prompt + response, add_special_tokens=False).input_ids]
    assert capsys.readouterr().err == ""
    sent = pickle.loads(pickle.dumps(load_tokenizer(name, matches_specials=True)))
    assert sent.encode(prompt) == theirs(prompt, add_special_tokens=False).input_ids


@pytest.mark.parametrize("kind", samples.TOKENIZERS)
def test_the_spelling_of_a_special_token_stays_text(tokenizer_folders, kind):
    tokenizer = load_tokenizer(tokenizer_folders[kind])
    for each in (tokenizer, pickle.loads(pickle.dumps(tokenizer))):
        assert not {0, 1, EOS} & set(each.encode_bare(["the </s> ship <s>"])[0])


@pytest.mark.parametrize("kind", ["bytes", *samples.TOKENIZERS])
def test_a_saved_tokenizer_is_the_same_here_and_in_transformers(tokenizer_folders, tmp_path, kind):
    ours = load_tokenizer(tokenizer_folders.get(kind, kind))
    ours.save(tmp_path)
    again, theirs = load_tokenizer(str(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    assert (again.digest, again.vocab, again.eos) == (ours.digest, len(theirs), theirs.eos_token_id)
    sample = " ".join(samples.sentences(5)) + "".join(map(chr, [*range(0x800), 0xFFFD, 0x1F642]))
    assert theirs(sample).input_ids == ours.encode(sample) + [EOS] * (kind == "unigram")
    if kind in ("bytes", "byte-level"):
        assert ours.decode([*ours.encode(sample), 10**6]) == theirs.decode(ours.encode(sample)) == sample
    assert kind != "bytes" or ours.encode(sample) == list(sample.encode())


def exported(tokenizer, folder):
    folder.mkdir()
    for name, content in tokenizer.exported_files({}).items():
        (folder / name).write_text(content, encoding="utf-8")
    return json.loads((folder / "tokenizer_config.json").read_text()), AutoTokenizer.from_pretrained(folder)


def test_an_export_has_no_setting_that_version_4_of_transformers_fails_on(folder, tmp_path):
    given = {"eos_token": "</s>", "extra_special_tokens": ["<s>"], "model_input_names": ["input_ids", "token_type_ids"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(given))
    settings, theirs = exported(load_tokenizer(str(folder)), tmp_path / "out")
    assert "extra_special_tokens" not in settings and "<s>" in theirs.all_special_tokens
    assert (list(theirs("the ship")), theirs.eos_token_id) == (["input_ids"], EOS)


def test_exported_bytes_with_new_tokens_have_a_pad_for_other_tools_and_come_back_the_same(tmp_path):
    ours = load_tokenizer(None, True, ["<end>"])
    _, theirs = exported(ours, tmp_path / "out")
    assert (theirs("ÿ<end>").input_ids, theirs.pad_token_id, len(theirs)) == ([195, 191, 256], 255, 257)
    again = load_tokenizer(str(tmp_path / "out"), True)
    assert (again.digest, again.eos) == (ours.digest, None)


def test_added_tokens_count_and_ids_past_16_bits_are_kept(corpus_of, folder):
    pipeline, settings = (json.loads((folder / f"tokenizer{end}.json").read_text()) for end in ("", "_config"))
    vocab = pipeline["model"]["vocab"]
    vocab |= {f"unused{id_}": id_ for id_ in range(len(vocab), 70_000)}
    settings["added_tokens_decoder"] = {"70000": {"content": "<think>", "special": False}}
    (folder / "tokenizer.json").write_text(json.dumps(pipeline))
    (folder / "tokenizer_config.json").write_text("\ufeff" + json.dumps(settings))
    assert samples.cached_documents(corpus_of(b"<think>", tokenizer=str(folder), vocab=70_001)) == [[70_000, EOS]]


def test_eos_may_come_from_the_models_config_and_without_one_a_blank_line_ends_a_document(corpus_of, folder):
    (folder / "tokenizer_config.json").unlink()
    (ids,) = samples.cached_documents(corpus_of(b'{"text": "the ship"}', "a.jsonl", tokenizer=str(folder)))
    assert load_tokenizer(str(folder)).decode(ids) == "the ship\n\n"
    (folder / "config.json").write_text(json.dumps({"eos_token_id": [EOS, 1]}))
    assert samples.cached_documents(corpus_of(b"the ship", tokenizer=str(folder)))[0][-1] == EOS


def test_what_is_not_a_tokenizer_is_refused(folder):
    with pytest.raises(ConfigError, match=r"is a file\. Give the folder"):
        load_tokenizer(str(folder / "tokenizer.json"))
    with pytest.raises(ConfigError, match=r"data\.tokenizer=.*gone is not a folder"):
        load_tokenizer(str(folder / "gone"))
    (folder / "tokenizer.json").write_text('{"model": 3')
    with pytest.raises(ConfigError, match="is damaged, or is not a tokenizer"):
        load_tokenizer(str(folder))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(ConfigError, match=r"has no tokenizer\.json, and it has no older files"):
        load_tokenizer(str(folder))
