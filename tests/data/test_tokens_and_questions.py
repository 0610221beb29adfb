import json

import pytest

WORDS = [["Ada", "King", "met", "Bo", "Li"], ["#", "Paris", '"']]
TAGS = [["B-PER", "I-PER", "O", "B-PER", "B-PER"], ["O", "B-LOC", "O"]]
IOB1 = [["I-PER", "I-PER", "O", "I-PER", "B-PER"], ["O", "I-LOC", "O"]]
BIOES = [["B-PER", "E-PER", "O", "S-PER", "S-PER"], ["O", "S-LOC", "O"]]
SENTENCES = list(zip(WORDS, TAGS, strict=True))


def conll(line="{word} {tag}", tags=TAGS, before=""):
    return "\n".join(
        before
        + "".join(line.format(word=w, tag=t, n=n) + "\n" for n, (w, t) in enumerate(zip(*s, strict=True), 1))
        for s in zip(WORDS, tags, strict=True)
    )


def cells(show):
    return "tokens\tner_tags\n" + "".join(f"{show(words)}\t{show(tags)}\n" for words, tags in SENTENCES)


FORMS = {
    "clean.txt": conll(),
    "unused-column.txt": conll("{word} {tag} 0"),
    "2003.txt": "-DOCSTART- -X- -X- O\n\n" + conll("{word} NNP I-NP {tag}", IOB1),
    "eng.testa": conll("{word} NNP I-NP {tag}", IOB1),
    "bioes.conll": conll(tags=BIOES),
    "lower-case.conll": conll(tags=[[tag.lower() for tag in tags] for tags in TAGS]),
    "tabs.tsv": conll("{word}\t{tag}"),
    "header.tsv": "word\ttag\n" + conll("{word}\t{tag}"),
    "numbered.conllu": conll("{n}\t{word}\t_\t{tag}", before="# sent_id = 1\n1-2\tAdaKing\t_\t_\n"),
    "windows.txt": conll().replace("\n", " \r\n").encode("utf-16"),
    "lines.jsonl": "\n".join(json.dumps({"tokens": words, "ner_tags": tags}) for words, tags in SENTENCES),
    "python-lists.tsv": cells(repr),
    "numpy-lists.tsv": cells(lambda items: f"[{' '.join(map(repr, items))}]"),
    "joined.tsv": cells(" ".join),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_tagged_words_gives_iob2(read, name):
    assert read(FORMS[name], name, task="entities") == SENTENCES


def test_an_entity_that_the_model_lacks_must_be_mapped(read):
    content = "Ada B-PER\nMay B-DATE\n"
    assert '"B-DATE" is none of' in read.refusal(content, "a.conll", task="entities")
    assert read.labels(content, "a.conll", task="entities", labelMap={"B-DATE": "O"}) == [["B-PER", "O"]]


def test_a_word_per_row_is_not_taken_for_sentences(read):
    content = "sentence_id,word,tag\n" + "".join(f"1,{w},{t}\n" for w, t in zip(*SENTENCES[0], strict=True))
    assert "has one word per row" in read.refusal(content, task="entities")


def test_plain_sentences_are_split_into_words(read):
    rows = read("Ada met Bo\nIt rained all day\n", "a.txt", task="entities")
    assert rows == [(["Ada", "met", "Bo"], None), (["It", "rained", "all", "day"], None)]


def test_a_sentence_with_a_missing_tag_is_counted(read):
    data = read.dataset(conll() + "\nLone O\nword\n", "a.conll", task="entities")
    assert (len(data.samples), data.pin.unreadable_rows) == (2, 1)
    assert 'a.conll line 11: "word" has 1 columns, not 2' in data.warnings[0]


PASSAGE = "Ada was born in 1815 [1]."
QUESTIONS = [("When?", PASSAGE, ["1815", "in 1815"]), ("Why?", PASSAGE, [])]


def test_squad_and_its_flattened_forms_give_the_same_questions(read):
    qas = [{"question": q, "answers": [{"text": text} for text in a * 2]} for q, _, a in QUESTIONS]
    squad = {"version": "v2.0", "data": [{"title": "Ada", "paragraphs": [{"context": PASSAGE, "qas": qas}]}]}
    flat = [{"question": q, "context": c, "answers": {"text": a}} for q, c, a in QUESTIONS]
    printed = "".join(f"{q}\t{c}\t{{'text': array({a}, dtype=object)}}\n" for q, c, a in QUESTIONS)
    assert read(json.dumps(squad), "a.json", task="questions") == QUESTIONS
    assert read("\n".join(map(json.dumps, flat)), "a.jsonl", task="questions") == QUESTIONS
    assert read(f"question\tcontext\tanswers\n{printed}", "a.tsv", task="questions") == QUESTIONS


def test_an_answer_that_looks_like_a_number_or_a_list_stays_text(read):
    content = f"Context,Question,Answer\n{PASSAGE},When?,1815\n{PASSAGE},Source?,[1]\n"
    assert read.labels(content, task="questions") == [["1815"], ["[1]"]]
