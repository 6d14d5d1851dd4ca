"""From records to ids and masks, against `transformers`."""

import csv
import datetime
import io
import json
import pickle
from collections import Counter

import numpy as np
import pytest
import transformers

from raymoe.config import ConfigError, DataConfig
from raymoe.data import Sampler, prepare_corpus
from raymoe.data.chat_template import ChatTemplate
from raymoe.data.conversations import Conversation
from raymoe.data.tokenizer import load_tokenizer
from tests.data import chats, samples
from tests.data.chats import END, EOS, talk
from tests.data.test_records import in_extents_of

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": "é"}}}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALLING = [
    *talk("1 + é?"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "2"},
    {"role": "assistant", "content": [{"type": "text", "text": "It is"}, {"type": "text", "text": " 2."}]},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chats.save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def theirs(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def read(corpus_of, folder):
    """Each sample's ids and mask."""

    def read(raw, name="a.jsonl", **keys):
        corpus = corpus_of(raw, name, **{"tokenizer": folder} | keys)
        learned = iter(np.fromfile(corpus.root / corpus.parts[0].folder / "learned.bin", np.uint8).tolist())
        return [(ids, [next(learned) for _ in ids]) for ids in samples.cached_documents(corpus)]

    return read


def ids_of(theirs, messages, template, **more):
    return theirs.apply_chat_template(messages, chat_template=template, **more)["input_ids"]


def learned_text(theirs, sample):
    return theirs.decode([id_ for id_, learned in zip(*sample, strict=True) if learned])


def answers(messages):
    return [each["content"] for each in messages if each["role"] == "assistant"]


@pytest.mark.parametrize("style", chats.STEADY)
def test_ids_are_those_of_transformers_and_each_answer_is_learned_with_its_end(read, theirs, style):
    given = [*chats.conversations(20), talk("asks", "is told", "asks in vain"), talk("", "Hello", "Hi", "")[1:]]
    for messages, sample in zip(given, read(chats.jsonl(given), chat_template=chats.STEADY[style]), strict=True):
        assert sample[0] == ids_of(theirs, messages, chats.STEADY[style])
        assert learned_text(theirs, sample) == "".join(answer + END for answer in answers(messages))


@pytest.mark.parametrize("style", ["plain", "marked", "marks no end"])
def test_the_mask_is_that_of_generation_markers_whatever_a_message_starts_or_ends_with(read, theirs, style):
    given = chats.conversations(40, edges=["", "\n", " ", "  ", "\n\n", "語", END, "<|turn|>assistant\n"])
    if style == "marks no end":  # an answer that spells its own end has one
        given = [each for each in given if not any(answer.endswith(END) for answer in answers(each))]
    for messages, sample in zip(given, read(chats.jsonl(given), chat_template=chats.STEADY[style]), strict=True):
        expected = theirs.apply_chat_template(messages, chat_template=chats.MARKED, return_assistant_tokens_mask=True)
        assert sample == (expected["input_ids"], expected["assistant_masks"])


@pytest.mark.parametrize("style", chats.REWRITING)
def test_a_turn_that_later_ones_rewrite_is_learned_once_after_its_own_prompt(read, theirs, style):
    template, messages = chats.REWRITING[style], talk("a", "hm</think>b", "c", "so</think>d", system="Be brief.")
    found = read(chats.jsonl([messages]), chat_template=template)
    assert [ids for ids, _ in found] == [ids_of(theirs, messages[:stop], template) for stop in (3, 5)]
    end = EOS if "ends" in style else END
    assert [learned_text(theirs, sample) for sample in found] == [answer + end for answer in answers(messages)]


def test_a_system_message_that_only_prompts_have_is_seen_before_each_answer(read, theirs):
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}<|turn|>{% if loop.last and"
        " messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}<|call|>{% else %}"
        " {{ m.content }}</s>{% endif %}{% endfor %}"
    )
    messages = talk("a", "b", "c", "d", system="Be brief.")
    for stop, sample in zip((2, 4), read(chats.jsonl([messages]), chat_template=template), strict=True):
        prompt = ids_of(theirs, messages[:stop], template, add_generation_prompt=True)
        assert sample[0][: sample[1].index(1)] == prompt and "Be brief." in theirs.decode(prompt)
        assert learned_text(theirs, sample) == f" {messages[stop]['content']}{EOS}"


@pytest.mark.parametrize("holdout", ["spread", "tail"])
def test_the_samples_of_a_conversation_are_held_out_together(corpus_of, folder, theirs, holdout):
    given = [talk(f"#{number}#", "a</think>b", "c", "d</think>e", "f", "g") for number in range(31)]
    template = chats.REWRITING["strips thinking"]
    corpus = corpus_of(chats.jsonl(given), "a.jsonl", tokenizer=folder, chat_template=template, holdout=holdout)
    seen = []
    for split in ("train", "validation"):
        rows = Sampler(corpus, split=split, seq_len=64, packing=False)
        seen.append(Counter(theirs.decode(row).split("#")[1] for row in rows.take(np.arange(len(rows))).inputs))
    assert {*seen[0].values(), *seen[1].values()} == {3} and len(seen[0]) + len(seen[1]) == 31


def test_tools_calls_and_parts_reach_the_template(read, theirs):
    (sample,) = read(samples.jsonl([{"messages": CALLING, "tools": [TOOL]}]), chat_template=chats.TOOLS)
    assert sample[0] == ids_of(theirs, CALLING, chats.TOOLS, tools=[TOOL])
    assert learned_text(theirs, sample) == f'add{{"a": 1, "b": "é"}}<|call|>[It is][ 2.]{END}'


@pytest.mark.parametrize("template", [chats.TOOLS, chats.TOOLS.replace("arguments | tojson", "arguments")])
def test_arguments_as_json_text_or_as_an_object_give_the_same_call(read, theirs, template):
    as_text = CALL | {"function": {"name": "add", "arguments": '{"a": 1, "b": "é"}'}}
    forms = [[CALLING[0], {"role": "assistant", "tool_calls": [call]}] for call in (CALL, as_text)]
    forms.append(
        [{"from": "human", "value": "1 + é?"}, {"from": "function_call", "value": json.dumps(CALL["function"])}]
    )
    found = read(chats.jsonl(forms), chat_template=template)
    assert found == [found[0]] * 3 and learned_text(theirs, found[0]) == 'add{"a": 1, "b": "é"}<|call|>'


def test_records_with_tools_take_the_template_for_tools(read, theirs, tmp_path):
    named = [{"name": "default", "template": chats.PLAIN}, {"name": "tool_use", "template": chats.TOOLS}]
    records = [{"messages": talk("a", "b"), "tools": [TOOL]}, {"messages": talk("a", "b")}]
    found = read(samples.jsonl(records), tokenizer=chats.save_tokenizer(tmp_path, named))
    both = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [ids for ids, _ in found] == [ids_of(both, talk("a", "b"), None, tools=tools) for tools in ([TOOL], None)]


def test_shares_of_a_file_give_the_cache_of_the_whole(corpus_of, folder, tmp_path):
    keys = {"tokenizer": folder, "chat_template": chats.REWRITING["moves the system prompt"], "max_bad_records": 1}
    whole = corpus_of(chats.jsonl(chats.conversations(9)) + b"[]\n" + chats.jsonl([MESSAGES]), "a.jsonl", **keys)
    config = DataConfig(path=str(tmp_path / "a.jsonl"), **keys)
    in_shares = prepare_corpus(config, tmp_path / "shares", tokenize=in_extents_of(200))
    assert samples.cached(in_shares) == samples.cached(whole)
    assert "line 10:" in (in_shares.root / in_shares.parts[0].folder / "skipped.txt").read_text()


def test_a_turn_of_weight_0_is_seen_and_not_learned(read, theirs):
    messages = talk("a", "wrong", "c", "right")
    messages[1]["weight"] = 0
    for template in chats.PLAIN, chats.MARKED:
        assert learned_text(theirs, *read(chats.jsonl([messages]), chat_template=template)) == f"right{END}"


def as_csv(record):
    sink = io.StringIO()
    csv.writer(sink).writerows([record, record.values()])
    return sink.getvalue().encode()


MESSAGES = talk("Add\n\n1 and 2", "3", system="Be brief.")
SHAREGPT = [{"from": "Human", "value": "Add\n\n1 and 2"}, {"from": "gpt", "value": "3"}]
ALPACA = {"instruction": "Add", "input": "1 and 2", "output": "3", "system": "Be brief."}
IN_PARTS = [each | {"content": [{"type": "text", "text": sign} for sign in each["content"]]} for each in MESSAGES]
FORMS = {
    "sharegpt.json": json.dumps([{"id": 1, "system": "Be brief.", "conversations": SHAREGPT}], indent=2).encode(),
    "alpaca.jsonl": samples.jsonl([ALPACA]),
    "alpaca.csv": as_csv({name.title(): text for name, text in ALPACA.items()}),
    "parts.jsonl": chats.jsonl([IN_PARTS]),
    "as text.csv": as_csv({"messages": json.dumps(MESSAGES)}),
    "a.parquet": samples.parquet({"id": [1], "messages": [[*MESSAGES[:2], MESSAGES[2] | {"name": "x"}]]}),
    "nested.jsonl": samples.jsonl([{"text": "no", "log": {"turns": MESSAGES}}]),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_conversation_gives_the_same_sample(read, name):
    keys = {"messages_field": "log.turns"} if name == "nested.jsonl" else {}
    assert read(FORMS[name], name, **keys) == read(chats.jsonl([MESSAGES]))


def test_a_record_with_text_is_text_and_a_notice_names_the_key(corpus_of, capsys):
    corpus = corpus_of(samples.jsonl([ALPACA | {"text": "a"}]), "a.jsonl")
    assert samples.cached_documents(corpus) == [list(b"a\n\n")]
    assert "data.messages_field=instruction" in capsys.readouterr().err


def test_the_date_is_pinned_in_any_format(read, theirs):
    (sample,) = read(chats.jsonl([MESSAGES]), chat_template=chats.DATED, chat_date="2001-02-03")
    assert theirs.decode(sample[0]).startswith("February 3, 2001 (Sat), 100%<s><|turn|>system")
    with pytest.raises(ConfigError, match=r"data\.chat_date=2001-02-03 has no effect"):
        read(chats.jsonl([MESSAGES]), chat_date="2001-02-03")


def test_a_template_keeps_its_day_on_another_machine(folder):
    template = ChatTemplate(load_tokenizer(folder).with_templates({"default": chats.DATED}))
    assert template.date == datetime.date.today().isoformat()
    question = Conversation(talk("a"), {})
    assert template.prompt(question) == pickle.loads(pickle.dumps(template)).prompt(question)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (chats.PLAIN.replace(END, ""), "writes no end-of-turn token"),
        (chats.PLAIN.replace(chats.ASK, chats.ASK.replace("\n", "\nhm")), r"line 1: .* the prompt has 'hm' where"),
        (chats.PLAIN.replace("m.content", "m.value"), "does not write an answer's content"),
        (chats.PLAIN.replace("in messages", "in messages if m.role != 'system'"), "leaves out .* role 'system'"),
        ("{% for m in messages %}", "TemplateSyntaxError"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "SecurityError"),
        ("{% include 'a.jsonl' %}", "no loader"),
        ("gone.jinja", "cannot be read"),
    ],
)
def test_a_template_in_which_the_turns_cannot_be_found_is_refused(read, template, cause):
    with pytest.raises(ConfigError, match=cause):
        read(chats.jsonl([MESSAGES]), chat_template=template)


def test_what_a_template_lacks_is_told(read, capsys):
    read(chats.jsonl([MESSAGES]), chat_template=chats.STEADY["ignores the prompt"])
    assert "ignores add_generation_prompt. '<|turn|>assistant\\n' is not learned" in capsys.readouterr().err
    ((ids, mask),) = read(chats.jsonl([MESSAGES]), chat_template=chats.PLAIN, tokenizer="bytes")
    assert bytes(np.array(ids, np.uint8)[np.array(mask, bool)]) == b"3<|end|>"
    assert "data.new_tokens" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="tokenizer=bytes has no default one"):
        read(chats.jsonl([MESSAGES]), tokenizer="bytes")


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": []}, "it has 0 messages"),
        ({"messages": talk(*"a" * 1001)}, "it has 1,001 messages"),
        ({"messages": "hello"}, "its field 'messages' is text that is not JSON"),
        ({"messages": [{"content": "a"}]}, "its message 1 has no role"),
        ({"messages": talk("a", None)}, "its message 2 has no content"),
        ({"messages": talk("a", 7)}, "the content of its message 2 is a number"),
        ({"messages": talk([{"type": "image_url"}], "b")}, "a part of type 'image_url'"),
        ({"messages": talk("\ud83d", "b")}, "lone surrogate"),
        ({"messages": CALLING}, "leaves out the call to 'add'"),
        ({"messages": MESSAGES, "tools": [TOOL]}, "leaves out its tools"),
        ({"messages": MESSAGES, "chat_template_kwargs": {"conversations": 1}}, "the chat template fails"),
        ({"instruction": "a"}, "it has no field 'output'"),
        ({"id": 1}, "it has no field 'messages'"),
    ],
)
def test_a_bad_conversation_is_reported_with_its_line_or_skipped(read, record, cause):
    raw = chats.jsonl([MESSAGES]) + json.dumps(record).encode()
    with pytest.raises(ConfigError, match=rf"a\.jsonl, line 2: .*{cause}"):
        read(raw)
    assert read(raw, max_bad_records=1) == read(chats.jsonl([MESSAGES]))


@pytest.mark.parametrize(("too_long", "packing"), [("cut", True), ("drop", True), ("cut", False)])
def test_rows_hold_each_conversation_once_and_whole_or_cut_at_the_end(
    read, corpus_of, folder, monkeypatch, too_long, packing
):
    monkeypatch.setattr("raymoe.data.packing.BLOCK", 64)
    given, width = [*chats.conversations(200), talk("unanswered"), talk("long " * 50, "late")], 65
    expected = [
        (ids[:width], mask[:width]) for ids, mask in read(chats.jsonl(given)) if too_long == "cut" or len(ids) <= width
    ]
    corpus = corpus_of(chats.jsonl(given), "a.jsonl", tokenizer=folder, too_long=too_long)
    found, pads = [], []
    for split in ("train", "validation"):
        rows = Sampler(corpus, split=split, seq_len=width - 1, packing=packing)
        for index in range(len(rows)):
            batch = rows.take(np.array([index]))
            size = batch.counts[0]
            ids, mask = np.append(batch.inputs[0, 0], batch.targets[0, :size]), np.append(0, ~batch.unscored[0, :size])
            cuts = np.flatnonzero(np.diff(batch.documents[0, :size])) + 1 if packing else []
            found += [(a.tolist(), b.tolist()) for a, b in zip(np.split(ids, cuts), np.split(mask, cuts), strict=True)]
            pads.append(batch.padding.mean())
    assert sorted(found) == sorted(each for each in expected if any(each[1]))
    assert (len(pads) < len(found) and np.mean(pads) < 0.15) if packing else len(pads) == len(found)


@pytest.mark.parametrize("template", [7, {"default": None}, [{"name": "default"}], ["{{ a }}"]])
def test_a_template_that_is_no_text_is_refused(corpus_of, tmp_path, template):
    raw, folder = chats.jsonl(chats.conversations(2)), chats.save_tokenizer(tmp_path, template)
    for key, given in ("tokenizer", folder), ("chat_template", f"{folder}/tokenizer_config.json"):
        with pytest.raises(ConfigError, match=f"data.{key}={given} has a chat_template that is neither text nor"):
            corpus_of(raw, "a.jsonl", **{key: given})
