"""Data gives the same examples however it was saved, and a broken row is named by file and line."""

import csv
import io
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from dlctl.errors import SpecError
from dlctl.hf.dataset import TextDataset
from tests.support.tiny_models import chat

CLASSIFIER = {"task": "sequence-classification"}
CHATS = [chat("red, é?", 'a "blue"\nstone'), chat("green", "flat")]
ROWS = [{"messages": each} for each in CHATS]
TABLE = 'text,label\n"red, é\nstone",no\nblue,yes\ngreen,no\n'


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def with_turns(key, change):
    return lines({key: [change(turn) for turn in each]} for each in CHATS)


@pytest.fixture
def examples(config_for):
    def examples(model, name, content, **settings):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        config = config_for(model, name, **settings)
        dataset = TextDataset(config, "train")
        items = [dataset[index] for index in range(len(dataset))]
        return config.model.labels, [{k: v.tolist() for k, v in each.items()} for each in items]

    return examples


def parquet(rows):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


def table(rows):
    text = io.StringIO()
    csv.writer(text).writerows([["prompt", "completion"], *rows])
    return text.getvalue()


SHAREGPT = {"user": "human", "assistant": "gpt"}
SAVED_CHATS = {
    "byte-order mark": ("a.jsonl", "\ufeff" + lines(ROWS)),
    "joined files": ("a.jsonl", "".join("\ufeff" + lines([row]) for row in ROWS)),
    "UTF-16": ("a.jsonl", lines(ROWS).encode("utf-16")),
    "CRLF": ("a.jsonl", lines(ROWS).replace("\n", "\r\n").replace("\\n", "\\r\\n")),
    "blank lines": ("a.jsonl", "\n" + lines(ROWS).replace("\n", "\n \n")),
    "no last newline": ("A.JSONL", lines(ROWS).strip()),
    "bare lists": ("a.jsonl", lines(CHATS)),
    "other case": (
        "a.jsonl",
        with_turns("Messages", lambda t: {"Role": t["role"].title(), "Content": t["content"]}),
    ),
    "from and value": (
        "a.jsonl",
        with_turns("conversations", lambda t: {"from": SHAREGPT[t["role"]], "value": t["content"]}),
    ),
    "parts": (
        "a.jsonl",
        with_turns("messages", lambda t: t | {"content": [{"type": "text", "text": t["content"]}]}),
    ),
    "turns as prompt": ("a.jsonl", lines({"prompt": c[:1], "completion": c[1:]} for c in CHATS)),
    "turns in cells": ("a.csv", table([json.dumps(c[:1]), json.dumps(c[1:])] for c in CHATS)),
    "one list": ("a.json", json.dumps(ROWS, indent=2)),
    "lines in .json": ("a.json", lines(ROWS)),
    "parquet": ("a.parquet", parquet(ROWS)),
    "two columns": ("a.csv", 'User;Assistant\nred, é?;"a ""blue""\nstone"\ngreen;flat\n'),
}


@pytest.mark.parametrize("how", SAVED_CHATS)
def test_chats_as_people_save_them(examples, llama, how):
    assert examples(llama, *SAVED_CHATS[how]) == examples(llama, "clean.jsonl", lines(ROWS))


SAVED_TABLES = {
    "Excel": ("a.csv", "\ufeff" + TABLE.replace("\n", "\r\n")),
    "semicolons": ("a.csv", 'text;label\n"red, é\nstone";no\nblue;yes\ngreen;no\n;\n;\n'),
    "separator line": ("a.csv", "sep=,\n" + TABLE),
    "tabs": ("a.tsv", 'text\tlabel\n"red, é\nstone"\tno\nblue\tyes\ngreen\tno\n'),
    "blank lines": ("a.csv", "\n" + TABLE.replace("yes\n", "yes\n\n")),
    "other case": (
        "a.csv",
        TABLE.replace("text,label", " Text, LABEL ").replace("green,no", "green, no "),
    ),
    "pandas index": ("a.csv", ',label,text\n0,no,"red, é\nstone"\n1,yes,blue\n2,no,green\n'),
}


@pytest.mark.parametrize("how", SAVED_TABLES)
def test_tables_as_people_save_them(examples, bert, how):
    clean = examples(bert, "clean.csv", TABLE, **CLASSIFIER)
    assert (clean[0], [each["labels"] for each in clean[1]]) == (["no", "yes"], [0, 1, 0])
    assert examples(bert, *SAVED_TABLES[how], **CLASSIFIER) == clean


@pytest.mark.parametrize(
    ("labels", "settings", "names", "indexes"),
    [
        ([10, "2", 2.0], {}, ["2", "10"], [1, 0, 0]),
        ([True, "False", "TRUE"], {}, ["false", "true"], [1, 0, 1]),
        (["Good", "bad", "good", "good"], {}, ["bad", "good"], [1, 0, 1, 1]),
        (["caf\u00e9", "tea", "cafe\u0301"], {}, ["caf\u00e9", "tea"], [0, 1, 0]),
        (["b", "a", 0], {"labels": ["b", "a"]}, ["b", "a"], [0, 1, 0]),
    ],
)
def test_labels(examples, bert, labels, settings, names, indexes):
    rows = lines({"text": "red", "label": label} for label in labels)
    found, items = examples(bert, "a.jsonl", rows, **CLASSIFIER, **settings)
    assert (found, [each["labels"] for each in items]) == (names, indexes)


def test_named_columns(examples, bert):
    renamed = TABLE.replace("text,label", "Review,stars")
    data = {"columns": {"text": "review", "label": "Stars"}}
    found = examples(bert, "a.csv", renamed, data=data, **CLASSIFIER)
    assert found == examples(bert, "clean.csv", TABLE, **CLASSIFIER)


def test_a_completion_keeps_its_leading_space(examples, llama):
    rows = lines([{"prompt": "red", "completion": " stone"}])
    assert examples(llama, "a.csv", table([["red", " stone"]])) == examples(llama, "a.jsonl", rows)


def test_a_tsv_file_that_quotes_nothing(examples, bert):
    pairs = [('"red" stone', "no"), ('"blue', "yes"), ('green"', "no")]
    unquoted = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in pairs)
    clean = lines({"text": text, "label": label} for text, label in pairs)
    assert examples(bert, "a.tsv", unquoted, **CLASSIFIER) == examples(
        bert, "a.jsonl", clean, **CLASSIFIER
    )


def test_an_edited_file_is_tokenized_again(examples, llama):
    assert examples(llama, "a.txt", "red\n") != examples(llama, "a.txt", "tan\n")


GOOD = lines(ROWS[:1])
BROKEN_CHATS = [
    ("a.jsonl", GOOD + '\n{"messages": [\n', {}, "a.jsonl:3: not JSON"),
    ("a.jsonl", GOOD + "7\n", {}, "a.jsonl:2: expected a JSON object"),
    ("a.jsonl", GOOD.encode() + b'{"text": "caf\xe9"}\n', {}, "a.jsonl:2: not UTF-8"),
    ("a.jsonl", '{"text": "\\ud83d"}\n', {}, "a.jsonl:1: has half of a Unicode character"),
    ("a.jsonl", "[" * 100_000, {}, "a.jsonl:1: too deep"),
    ("a.json", '[\n{"text": "a"},\n{"text": }\n]', {}, "a.json:3: not JSON"),
    ("a.json", '[\n{"text": "a"},\n\n{"text": ""}\n]', {}, "a.json:4: text is empty"),
    ("a.json", '[\n{"text": "a"},\n', {}, "does not end with ]"),
    ("a.jsonl", GOOD + lines([{"messages": CHATS[0][:1]}]), {}, "a.jsonl:2: has no token to learn"),
    ("a.jsonl", lines([{"messages": chat("a", " ")}]), {}, "turn 2 is empty"),
    ("a.jsonl", GOOD.replace("assistant", "asistant"), {}, "did you mean assistant"),
    ("a.jsonl", lines([{"messages": "hello"}]), {}, "not a list of turns"),
    ("a.jsonl", GOOD, {"max_length": 5}, "a.jsonl:1: has no token to learn.*set data.max_length"),
    ("a.jsonl", '{"question": "a", "answer": "b"}', {}, "{user: question, assistant: answer}"),
    ("a.jsonl", '{"prompt": "a", "reply": "b"}', {}, "no column completion.*{completion: reply}"),
    (
        "a.jsonl",
        '{"body": "a"}',
        {"columns": {"text": "bodi"}},
        "no column bodi.*did you mean body",
    ),
    ("a.csv", TABLE, {}, "a.csv:2: has a label.*sequence-classification"),
    ("a.jsonl", "\n\n", {}, "a.jsonl has no examples"),
    ("a.parquet", "text", {}, "cannot be read as Parquet"),
    ("a.jsonl", GOOD, {"max_length": 513}, "takes 512 tokens at most"),
]


@pytest.mark.parametrize(
    ("name", "content", "data", "message"), BROKEN_CHATS, ids=lambda v: str(v)[:24]
)
def test_a_broken_chat_is_named(examples, llama, name, content, data, message):
    with pytest.raises(SpecError, match=f"(?s){message}"):
        examples(llama, name, content, data=data)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE + "red, small,no\n", "a.csv:6: has 3 values, and 2 columns"),
        (TABLE + '"red,no\nblue,yes\n', "a.csv:6: a quote is not closed"),
        (TABLE + "red\n", "a.csv:6: the label is empty"),
        (TABLE + "red,0.5\n", "a.csv:6: the label 0.5 is not a class"),
        ("text,label\nred,no\n", "every example has the label no"),
        ("text,stars\nred,1\n", "a.csv:2: has no column label; it has text, stars"),
    ],
)
def test_a_broken_table_is_named(examples, bert, content, message):
    with pytest.raises(SpecError, match=message):
        examples(bert, "a.csv", content, **CLASSIFIER)
