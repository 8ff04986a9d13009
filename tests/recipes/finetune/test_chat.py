import csv
import itertools
import json

import pytest
import torch

from tests.recipes.finetune.tiny import CHAT_TEMPLATE, conversation, sums, write_lines, write_tiny_model
from trainer_app.errors import Refused
from trainer_app.recipes.documents import TokenizedPassages, pad
from trainer_app.recipes.finetune import CausalLM

TWO_TURNS = [{"role": "system", "content": "Be brief."}, *conversation("Hi", "Héllo 😀", "Héllo 😀", "Hi")]
PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"


@pytest.fixture
def load(tmp_path, chat_model):
    def load(*records, template=None, **options):
        if template:
            (tmp_path / "chat.jinja").write_text(template)
            options["chat_template"] = tmp_path / "chat.jinja"
        file = write_lines(tmp_path / "chat.jsonl", records)
        return TokenizedPassages(file, **{"tokenizer": chat_model, "val_fraction": 0, "test_fraction": 0} | options)

    return load


def trained(data, index=0):
    """Returns the text of each run of tokens that have a label."""
    labels = data[index]["labels"].tolist()
    runs = itertools.groupby(labels, key=lambda label: label != -100)
    return [data.tokenizer.decode(list(run)) for has_label, run in runs if has_label]


# Each has a habit of the templates that real models come with.
TEMPLATES = {
    "plain": (CHAT_TEMPLATE, ["Héllo 😀<end>\n", "Hi<end>\n"]),
    "thinks in its last turn only": (
        "{% for m in messages %}<turn>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}(think){% endif %}"
        "{{ m.content }}<end>\n{% endfor %}" + PROMPT,
        ["Héllo 😀<end>\n", "(think)Hi<end>\n"],
    ),
    "ends the whole text": (
        "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<turn>assistant\n{% else %}<end>{% endif %}",
        ["Héllo 😀<end>", "Hi<end><end>"],
    ),
    "has no prompt for an answer": (
        "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}<end>{% endfor %}",
        ["Héllo 😀<end>", "Hi<end>"],
    ),
    "moves the system message to the last turn": (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.last %}{{ messages[0].content }}{% endif %}"
        "{{ m.content }}]{% else %}{{ m.content }}<end>{% endif %}{% endfor %}",
        ["Héllo 😀<end>", "Hi<end>"],
    ),
    "marks the answers itself": (
        "{% for m in messages %}<turn>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<end>"
        "{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}.{% endfor %}" + PROMPT,
        ["Héllo 😀<end>", "Hi<end>"],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_tokens_are_the_templates_and_only_the_answers_have_labels(load, name):
    template, answers = TEMPLATES[name]
    data = load({"messages": TWO_TURNS}, template=template)
    expected = data.tokenizer.apply_chat_template(TWO_TURNS, tokenize=True, return_dict=True)["input_ids"]
    assert data[0]["input_ids"].tolist() == expected
    assert trained(data) == answers


@pytest.mark.parametrize("name", ["plain", "marks the answers itself"])
def test_an_answer_in_the_prompt_or_with_weight_0_is_only_context(load, name):
    template, answers = TEMPLATES[name]
    weighted = [message | {"weight": int(number != 2)} for number, message in enumerate(TWO_TURNS)]
    data = load({"prompt": TWO_TURNS[:4], "completion": TWO_TURNS[4:]}, {"messages": weighted}, template=template)
    assert trained(data, 0) == trained(data, 1) == answers[1:]


def test_prompt_and_completion_are_a_turn_of_each(load):
    data = load({"Prompt": "Hi", "Completion": "{{ 1 + 1 }}"}, {"messages": conversation("Hi", "{{ 1 + 1 }}")})
    torch.testing.assert_close(data[0], data[1])
    assert trained(data) == ["{{ 1 + 1 }}<end>\n"]


def test_tool_calls_are_trained_and_their_results_are_not(load):
    template = (
        "{{ tools[0].name }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}"
        "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}<end>{% endfor %}" + PROMPT
    )
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Time?"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"zone": None}]},
        {"role": "tool", "content": "noon"},
        {"role": "assistant", "content": "Noon."},
    ]
    data = load({"messages": messages, "tools": [{"name": "clock"}]}, template=template)
    assert trained(data) == ['[{"zone": null}]<end>', "Noon.<end>"]
    assert data.tokenizer.decode(data[0]["input_ids"]).startswith("clock<turn>user\nTime?<end>")


def test_a_tool_call_needs_a_template_that_writes_it(load):
    record = {"messages": [*conversation("Time?"), {"role": "assistant", "tool_calls": [{"name": "clock"}]}]}
    with pytest.raises(Refused, match="(?s)line 1: .*does not write the 'tool_calls' of message 2.*chat_template"):
        load(record)
    template = (
        "{% for m in messages %}{% if m.tool_calls %}[CALL]{{ m.tool_calls[0].name }}<end>"
        "{% elif m.role == 'user' %}[{{ m.content }}]{% else %} {{ m.content }}<end>{% endif %}{% endfor %}"
    )
    assert trained(load(record, template=template)) == ["[CALL]clock<end>"]


def test_what_else_a_template_leaves_out_gets_a_warning(load):
    def warnings(*records, template=None):
        notes = load(*records, template=template).trainer_app_notes(None)
        return [text.partition(".")[0] for label, text in notes if label == "warning"]

    records = [{"messages": TWO_TURNS}] * 2 + [{"messages": TWO_TURNS[1:], "tools": [{"name": "clock"}]}]
    assert warnings(*records[:2]) == []
    assert warnings(*records, template=CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")) == [
        "in 2 conversations, the chat template leaves out all or most of a message of the system",
        "in 1 conversation, the chat template leaves out the tools",
    ]


def test_a_table_may_have_a_system_column_and_lists_as_json(tmp_path, chat_model):
    with open(tmp_path / "a.csv", "w", newline="") as file:
        row = ["Be brief.", json.dumps(TWO_TURNS[1:4]), json.dumps(TWO_TURNS[4:])]
        csv.writer(file).writerows([["system", "prompt", "completion"], row])
    data = TokenizedPassages(tmp_path, tokenizer=chat_model, val_fraction=0, test_fraction=0)
    assert data.tokenizer.decode(data[0]["input_ids"]) == data.tokenizer.apply_chat_template(TWO_TURNS, tokenize=False)
    assert trained(data) == ["Hi<end>\n"]


def test_a_resume_can_tell_that_the_template_was_edited(load):
    templates = [CHAT_TEMPLATE, CHAT_TEMPLATE, "Hello. " + CHAT_TEMPLATE]
    first, same, edited = (load({"messages": TWO_TURNS}, template=each).trainer_app_state(0, 0) for each in templates)
    assert first == same != edited
    assert load({"text": "a document"}).trainer_app_state(0, 0) == {"facts": {}}


def test_a_template_gets_the_same_date_on_every_day(load):
    data = load({"messages": TWO_TURNS}, template="{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE)
    assert data.tokenizer.decode(data[0]["input_ids"]).startswith("01 Jan 2025")


def test_a_line_that_also_has_text_is_a_document_unless_its_messages_are_named(load):
    record = {"text": "abc", "messages": TWO_TURNS, "turns": TWO_TURNS}
    assert len(load(record)[0]) == 4
    assert trained(load(record, text_field="messages")) == trained(load(record, text_field="turns")) != []


def test_the_plan_marks_an_example_and_says_what_becomes_of_long_ones(load):
    contents = [("x" * 50, "left out"), ("Hi", "\x1b[2JYo"), ("Hi", "y" * 50), ("Hi", "z" * 50)]
    data = load(*({"messages": conversation(*each)} for each in contents), max_tokens=40)
    assert [len(sample["input_ids"]) for sample in data] == [29, 40, 40]
    assert trained(data, 1) == ["y" * 19]
    notes = dict(data.trainer_app_notes(None))
    assert notes["chat"].splitlines() == [
        "4 conversations of up to 79 tokens · 3 too long for data.max_tokens=40",
        "2 cut off there, and 1 left out because no answer begins before that",
    ]
    assert notes["example"].splitlines()[1:] == [r"<turn>user\nHi<end>\n<turn>assistant\n", r"⟦\x1b[2JYo<end>\n⟧"]


def test_the_limit_is_the_models_context(load):
    assert len(load({"messages": conversation("Hi", "y" * 500)})[0]["input_ids"]) == 160
    with pytest.raises(Refused, match="data.max_tokens=161 is more than the 160"):
        load({"messages": TWO_TURNS}, max_tokens=161)
    with pytest.raises(Refused, match="(?s)no conversation.*within its first 5 tokens.*data.max_tokens"):
        load({"messages": TWO_TURNS}, max_tokens=5)


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_the_loss_is_that_of_transformers_and_weighs_the_answers_tokens(load, chat_model):
    data, model = load(*({"messages": messages} for messages in sums(4))), CausalLM(chat_model)
    samples = list(data)
    counts = [sum(len(m["content"]) + 2 for m in messages if m["role"] == "assistant") for messages in sums(4)]
    losses = [model.net(sample["input_ids"][None], labels=sample["labels"][None]).loss for sample in samples]
    step = model.training_step(pad(samples), 0)
    assert step["weight"] == sum(counts)
    torch.testing.assert_close(step["loss"], sum(map(torch.mul, losses, counts)) / sum(counts))


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [{"role": "human", "content": "x"}]}, 'message 1.*unknown role "human".*user, assistant'),
        ({"messages": conversation("Hi")}, "no assistant turn.*Add a message"),
        ({"messages": []}, "no assistant turn"),
        ({"prompt": "Hi", "completion": " "}, "no assistant turn"),
        ({"prompt": "Hi", "answer": "x"}, r"no 'completion', only \['prompt', 'answer'\].*data.text_field"),
        ({"prompt": "Hi", "completion": 4}, "'completion' is 4.*string"),
        ({"messages": [{"from": "gpt", "value": "x"}]}, "message 1.*no 'role'"),
        ({"messages": [{"role": "assistant", "content": None}]}, "message 1.*no 'content'"),
        ({"messages": [{"role": "assistant", "content": [{"type": "image"}]}]}, "message 1.*must be a string"),
        ({"messages": [{"role": "assistant", "content": "x", "weight": 0.5}]}, "message 1.*weight 0.5"),
        ({"messages": ["Hi"]}, "message 1.*List objects"),
        ({"messages": "[{'role': 'user'}]"}, "not JSON.*double quotes"),
        ({"messages": {"role": "user"}}, "must be a list"),
        ({"text": "a document"}, r"only \['text'\]"),
    ],
)
def test_a_malformed_conversation_is_named_by_its_line(load, record, message):
    with pytest.raises(Refused, match=f"(?s)chat.jsonl, line 2\\b.*{message}"):
        load({"messages": TWO_TURNS}, record)


def test_a_file_of_other_columns_is_told_which_are_read(load):
    with pytest.raises(Refused, match=r"(?s)line 1, has no 'text', only \['question'\].*'prompt' and 'completion'"):
        load({"question": "x"})


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "does not fit the chat template.*Roles must alternate"),
        ("{% for m in messages %}{{ m.role }}{% endfor %}", "does not write the 'content' of message 3"),
        ("{{ messages | map(attribute='content') | list * 2 }}", "cannot tell where.*message 3.*generation"),
    ],
)
def test_a_template_that_does_not_take_a_conversation_is_named(load, template, message):
    with pytest.raises(Refused, match=f"(?s)chat.jsonl, line 1\\b.*{message}"):
        load({"messages": TWO_TURNS}, template=template)


def test_a_tokenizer_without_a_template_is_refused_until_it_is_given_one(load, tmp_path):
    write_tiny_model(tmp_path / "base")
    record, base = {"messages": conversation("Hi", "Yo")}, str(tmp_path / "base")
    with pytest.raises(Refused, match="(?s)chat.jsonl, line 1.*no chat template.*model.chat_template"):
        load(record, tokenizer=base)
    assert (load(record, tokenizer=base, template=CHAT_TEMPLATE)[0]["labels"] != -100).sum() == 4
    assert CausalLM(base, chat_template=tmp_path / "chat.jinja").tokenizer.chat_template == CHAT_TEMPLATE
    with pytest.raises(Refused, match="model.chat_template does not open"):
        CausalLM(base, chat_template="missing.jinja")
