"""Conversations, and chat templates in the styles that published models have."""

import json
import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.data import samples

END, EOS = "<|end|>", "</s>"
SPECIALS = ["<s>", EOS, "<|turn|>", END, "<|call|>"]
ASK = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
HEAD = "{% for m in messages %}<|turn|>{{ m.role }}\n"
MARKED = (
    "{{ bos_token }}" + HEAD + "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\n' }}{% endfor %}" + ASK
)
PLAIN = MARKED.replace("{% generation %}", "").replace("{% endgeneration %}", "")
TOOLS = (
    "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>{% endif %}" + HEAD + "{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for part in m.content %}[{{ part.text }}]{% endfor %}{% endif %}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ '<|call|>' if m.tool_calls else '<|end|>' }}{% endfor %}" + ASK
)
DATED = "{{ strftime_now('%B %-d, %Y (%a), 100%') if strftime_now is defined }}" + PLAIN
# All of these write a conversation's turns as they would write them at its end.
STEADY = {
    "plain": PLAIN,
    "marked": MARKED,
    "marks no end": MARKED.replace("<|end|>{% endgeneration %}", "{% endgeneration %}<|end|>"),
    "ignores the prompt": PLAIN.removesuffix(ASK),
    "always prompts": PLAIN.removesuffix(ASK) + "<|turn|>assistant{{ '\n' }}",
    "closes with an EOS": PLAIN + "{{ eos_token if not add_generation_prompt }}",
    "dated": DATED,
}
REWRITING = {
    "strips thinking": HEAD
    + "{{ m.content if loop.last else m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
    + ASK,
    "moves the system prompt": (
        "{% set turns = messages | rejectattr('role', 'eq', 'system') | list %}"
        "{% set last = turns | selectattr('role', 'eq', 'user') | list | last %}{% for m in turns %}<|turn|>"
        "{{ m.role }}\n{% if m is sameas last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}<|end|>{% endfor %}" + ASK
    ),
    "ends the last turn differently": (
        HEAD + "{{ m.content }}{{ eos_token if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}" + ASK
    ),
}


def save_tokenizer(folder, template=PLAIN):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(trim_offsets=True), processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])]
    )
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([*samples.sentences(50), *["user\n\n", "assistant\n\n"] * 50], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": EOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return str(folder)


def talk(*texts, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def conversations(count, seed=0, longest=6, edges=("",)):
    """`edges` are put at the ends of a message."""
    rng = random.Random(seed)

    def text():
        return rng.choice(edges) + samples.sentence(rng, rng.randrange(longest)) + rng.choice(edges)

    return [
        talk(*(text() for _ in range(2 * rng.randint(1, 3))), system=rng.choice([None, "Be brief."]))
        for _ in range(count)
    ]


def jsonl(chats):
    return samples.jsonl({"messages": messages} for messages in chats)
