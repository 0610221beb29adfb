"""Users' text and chat files, as the tokens that calibrate and score."""

import copy
import csv
import json
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from quantfleet_api.failures import Failure
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.root import RngdSpec
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.targets.rngd.sequences import read_texts
from tests.support.language_models import chats, sentences, tiny_tokenizer, write_text

CHATS = chats(20)
PAIRS = [(user["content"], assistant["content"]) for user, assistant in CHATS]
SPEAKERS = {"user": "human", "assistant": "gpt"}


def read(file, *, source=None, calibration=None, tokenizer=None, **gate):
    data = {"data": {"uri": str(file), **(source or {})}} if file else {}
    written = {"target": "RNGD", "model": {"uri": "m"}, "gate": {"minTokens": 64, **data, **gate}}
    spec = RngdSpec.model_validate(written | {"calibration": calibration}, context=LOCAL)
    folder = Path(file or calibration["data"]["uri"]).parent
    access = Access(folder, folder)
    return read_texts(spec, tokenizer or tiny_tokenizer(), access, limit=1024, calibrates=bool(calibration))


def whole(passages):
    return sorted(tiny_tokenizer().decode(passage.tokens) for passage in passages)


def scored(passages):
    return sorted(tiny_tokenizer().decode([p.tokens[at + 1] for at in p.scored]) for p in passages)


def save(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([list(rows[0]), *(row.values() for row in rows)])
    else:
        path.write_text(
            json.dumps(rows, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        )
    return path


LAYOUTS = {
    "openai.jsonl": [{"messages": chat} for chat in CHATS],
    "openai.parquet": [{"prompt": chat[0]["content"], "messages": chat} for chat in CHATS],
    "pandas.csv": [{"id": number, "messages": chat} for number, chat in enumerate(CHATS)],
    "bare.jsonl": CHATS,
    "bare.json": CHATS,
    "own-name.jsonl": [{"log": chat} for chat in CHATS],
    "parts.jsonl": [
        {"messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in chat]}
        for chat in CHATS
    ],
    "sharegpt.json": [
        {"conversations": [{"from": SPEAKERS[m["role"]], "value": m["content"]} for m in chat]}
        for chat in CHATS
    ],
    "alpaca.json": [{"instruction": asked, "input": "", "output": answer} for asked, answer in PAIRS],
    "pairs.csv": [{"Prompt": asked, "Response": answer} for asked, answer in PAIRS],
    "trl.jsonl": [{"prompt": chat[:1], "completion": chat[1:]} for chat in CHATS],
    "preferences.jsonl": [{"prompt": chat[0]["content"], "chosen": chat} for chat in CHATS],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_chat_goes_through_the_template_and_only_its_answer_is_scored(name, tmp_path):
    passages = read(save(tmp_path / name, LAYOUTS[name])).gate
    assert whole(passages) == sorted(
        f"<s><|user|>{asked}</s><|assistant|>{answer}" for asked, answer in PAIRS
    )
    assert scored(passages) == sorted(answer for _, answer in PAIRS)


def test_named_columns_a_system_prompt_and_alpacas_input_are_read(tmp_path):
    rows = [{"system": "Be brief.", "q": asked, "input": "Go on.", "a": answer} for asked, answer in PAIRS]
    passages = read(
        save(tmp_path / "d.jsonl", rows), source={"columns": {"prompt": "q", "completion": "a"}}
    ).gate
    asked, answer = min(PAIRS)
    assert (
        whole(passages)[0] == f"<s><|system|>Be brief.</s><|user|>{asked}\n\nGo on.</s><|assistant|>{answer}"
    )


def with_template(template):
    tokenizer = copy.deepcopy(tiny_tokenizer())
    tokenizer.chat_template = template
    return tokenizer


def test_tool_calls_reach_the_template_parsed_and_are_scored(tmp_path):
    template = (
        "{{ tools[0].function.name }} {{ date_string[-4:] }}"
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}</s>{{ c.function.arguments | tojson }}{% endfor %}"
        "{% endfor %}"
    )
    calls = [{"type": "function", "function": {"name": "find", "arguments": '{"animal":"fox"}'}}]
    answer, tools = (
        {"role": "assistant", "content": None, "tool_calls": calls},
        [{"function": {"name": "find"}}],
    )
    rows = [{"messages": [chat[0], answer], "tools": tools} for chat in CHATS]
    passages = read(save(tmp_path / "d.jsonl", rows), tokenizer=with_template(template)).gate
    assert set(scored(passages)) == {'find{"animal": "fox"}'}
    assert whole(passages)[0].startswith("find 2025<|user|>")


def test_chats_that_cannot_be_read_are_named(tmp_path):
    rows = [{"messages": [{"role": "narrator", "content": "Once"}]}] * 5 + LAYOUTS["openai.jsonl"]
    with pytest.raises(Failure, match=r"line 1: .* a turn from 'narrator'"):
        read(save(tmp_path / "d.jsonl", rows))
    file, strict = (
        save(tmp_path / "e.jsonl", CHATS),
        with_template("{{ raise_exception('roles must alternate') }}"),
    )
    with pytest.raises(Failure, match=r"refuses e.jsonl line \d+ \(roles must alternate\)"):
        read(file, tokenizer=strict)
    with pytest.raises(Failure, match=r"cut off before their answer, so raise gate\.sequenceLength"):
        read(file, sequenceLength=16)


@pytest.mark.parametrize("between", ["\n\n", "\r\n", " ", "\n\t"])
def test_a_plain_file_is_running_text_and_none_of_it_is_lost(tmp_path, between):
    chance = random.Random(0)
    text = between.join(sentences(chance, 3) for _ in range(100))
    (tmp_path / "book.txt").write_bytes(text.encode())
    passages = read(tmp_path / "book.txt", sequenceLength=256).gate
    assert 8 < len(passages) < 30
    assert all(passage.tokens[0] == 0 for passage in passages)
    assert sorted(" ".join(scored(passages)).split()) == sorted(text.split())


def test_a_folder_of_documents_is_read_whole(tmp_path):
    (tmp_path / "docs").mkdir()
    for seed, name in enumerate(("guide.txt", "notes.txt")):
        (tmp_path / "docs" / name).write_text(sentences(random.Random(seed), 10))
    assert len(read(tmp_path / "docs").gate) == 2


def test_every_long_row_is_started_before_any_is_continued(tmp_path):
    texts = [f"{number} {sentences(random.Random(number), 50)}" for number in range(5)]
    passages = read(save(tmp_path / "d.jsonl", texts), sequenceLength=32, maxTokens=200).gate
    assert [len(passage.scored) for passage in passages] == [31] * 6 + [14]
    assert [text[0] for text in scored(passages[:5])] == list("01234")


@pytest.mark.parametrize("gate_has_its_own_source", [False, True])
def test_no_row_both_calibrates_and_is_scored(tmp_path, gate_has_its_own_source):
    file = write_text(tmp_path / "d.jsonl", 30)
    texts = read(gate_has_its_own_source and file, calibration={"data": {"uri": str(file)}, "samples": 10})
    assert (len(texts.calibration), len(texts.gate)) == (10, 20)
    assert not set(whole(texts.calibration)) & set(whole(texts.gate))


def test_neither_the_order_of_the_rows_nor_their_repeats_change_what_is_scored(tmp_path):
    rows = [json.loads(line) for line in write_text(tmp_path / "d.jsonl", 200).read_text().splitlines()]
    files = save(tmp_path / "a.jsonl", rows), save(tmp_path / "b.jsonl", rows[::-1] + rows[:1] * 500)
    plain, shuffled = (read(file, maxTokens=64).gate for file in files)
    assert plain == shuffled


def test_a_repeated_row_counts_once(tmp_path):
    with pytest.raises(Failure, match="it leaves 8 tokens to score"):
        read(save(tmp_path / "d.jsonl", ["The fox hunts mice in the dark."] * 500))


@pytest.mark.parametrize("answer", ["a", "is", "ant"])
def test_a_short_answer_is_not_mistaken_for_part_of_its_turns_header(tmp_path, answer):
    rows = [
        [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": answer}] for n in range(70)
    ]
    passages = read(save(tmp_path / "d.jsonl", rows)).gate
    assert set(scored(passages)) == {answer}


def test_reasoning_in_a_field_of_its_own_is_scored_where_the_template_shows_it(tmp_path):
    template = (
        "{% for m in messages %}<|{{ m.role }}|>"
        "{% if loop.last %}{{ m.reasoning_content }}</s>{% endif %}{{ m.content }}</s>{% endfor %}"
    )
    rows = [
        [user, {**answer, "reasoning_content": "Well."}, user, {**answer, "reasoning_content": "Hmm."}]
        for user, answer in CHATS
    ]
    passages = read(save(tmp_path / "d.jsonl", rows), tokenizer=with_template(template)).gate
    assert scored(passages) == sorted(f"{answer}Hmm.{answer}" for _, answer in PAIRS)


def test_an_answer_is_scored_although_the_template_moves_the_system_prompt_past_it(tmp_path):
    template = (
        "{% for m in messages[1:] %}<|{{ m.role }}|>"
        "{% if loop.revindex == 2 %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}</s>{% endfor %}"
    )
    system = {"role": "system", "content": "Be brief."}
    rows = [
        [system, *chat, {"role": "user", "content": "More?"}, {"role": "assistant", "content": "No"}]
        for chat in CHATS
    ]
    passages = read(save(tmp_path / "d.jsonl", rows), tokenizer=with_template(template)).gate
    assert scored(passages) == sorted(f"{answer}No" for _, answer in PAIRS)
