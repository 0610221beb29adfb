"""`quantfleet serve --simulate-npus` on a tiny Llama, asked by the real `openai` client."""

from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import openai
import pytest
import requests
import torch

from quantfleet import output_folder
from quantfleet_cli.cluster import predict
from quantfleet_cli.main import main
from quantfleet_operator.plan.rollouts import analysis
from quantfleet_runtime.llm_serving.simulator.api import Api
from quantfleet_runtime.llm_serving.simulator.protocol import ChatRequest
from quantfleet_runtime.store import open_store
from quantfleet_runtime.targets.rngd.checkpoint import load_tokenizer
from quantfleet_runtime.targets.rngd.simulation import load_simulation
from tests.support.language_models import FACTS, tiny_artifact
from tests.support.llm_server import simulated

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "The owl sleeps all day on a branch."}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("fables")
    _, digest = tiny_artifact(root)
    (root / "served").mkdir()
    output_folder.write(open_store(str(root / "store")), digest, root / "served", "fables")
    return root / "served"


@pytest.fixture(scope="module")
def url(folder):
    # The simulation takes these flags of furiosa-llm too. Neither changes this model's answers.
    options = ("--set=pipelineParallelSize=2", '--set=chatTemplateKwargs={"enable_thinking": false}')
    with simulated(folder, "fables", *options) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def complete(client, prompt="The owl", **options):
    return client.completions.create(**{"model": "fables", "prompt": prompt, "temperature": 0, **options})


def test_a_completion_is_what_transformers_generates_from_the_simulation(client, folder):
    prompt = "The bee makes honey from wild flowers. " * 40 + "The eel"
    tokenizer = load_tokenizer(folder / "checkpoint")
    tokens = tokenizer.encode(prompt)
    generated = load_simulation(folder / "checkpoint").generate(
        torch.tensor([tokens]), max_new_tokens=6, do_sample=False
    )
    expected = tokenizer.decode(generated[0, len(tokens) :], skip_special_tokens=True)

    for given in (prompt, tokens):
        answer = complete(client, given, max_tokens=6)
        assert (answer.choices[0].text, answer.choices[0].finish_reason) == (expected, "length")
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(tokens), 6)
    assert [model.id for model in client.models.list()] == ["fables"]


def test_requests_at_once_and_prompts_in_a_list_each_get_their_own_answer(client):
    prompts = [f"The {animal}" for animal in FACTS]
    with ThreadPoolExecutor(len(prompts)) as pool:
        apart = [
            answer.choices[0].text
            for answer in pool.map(lambda p: complete(client, p, max_tokens=3), prompts)
        ]
    assert apart == [choice.text for choice in complete(client, prompts, max_tokens=3).choices]
    assert [text.split() for text in apart] == [fact.split()[:3] for fact in FACTS.values()]


def test_a_streamed_chat_adds_up_to_the_whole_one(client):
    request = {"model": "fables", "messages": CHAT, "temperature": 0, "max_completion_tokens": 20}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert whole.choices[0].message.content.startswith("The ")
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert (chunks[0].choices[0].delta.role, last.usage) == ("assistant", whole.usage)


def test_predict_gives_the_same_text_the_same_answer(url, capsys):
    arguments = Namespace(text=["The bee"] * 2, image=None, json=None, output=None)
    predict._generate(predict.Served("fables", url, {}), arguments)
    first, second = capsys.readouterr().out.splitlines()
    assert first == second
    assert first.startswith("The ")


def test_no_part_of_a_stop_string_is_streamed(client):
    chunks = list(complete(client, stop=["ll day o"], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " sleeps a"
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_sampling_follows_its_seed_and_its_limits(client):
    def sampled(**options):
        return [choice.text for choice in complete(client, ["The owl"] * 3, temperature=3, **options).choices]

    assert sampled(seed=1) == sampled(seed=1) != sampled(seed=2)
    assert len(set(sampled(seed=1))) == 3
    greedy = [complete(client).choices[0].text] * 3
    assert (
        sampled(top_p=1e-6) == sampled(extra_body={"top_k": 1}) == sampled(extra_body={"min_p": 1}) == greedy
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": "other"}, openai.NotFoundError, "this is 'fables'"),
        ({"max_tokens": 5000}, openai.BadRequestError, "maximum context length is 1024"),
        ({"temperature": -1}, openai.BadRequestError, "temperature"),
        ({"n": 2}, openai.BadRequestError, "<= 1 - at `$.n`"),
        ({"extra_body": {"top_k": 0}}, openai.BadRequestError, "use -1"),
        ({"extra_body": {"repetition_penalty": 3}}, openai.BadRequestError, "repetition_penalty"),
        ({"prompt": [10**6]}, openai.BadRequestError, "token IDs must be"),
        ({"prompt": [[]]}, openai.BadRequestError, "empty"),
        ({"logprobs": 0}, openai.BadRequestError, "does not support logprobs"),
    ],
)
def test_a_bad_request_is_refused_in_openais_shape(client, options, error, message):
    with pytest.raises(error) as caught:
        complete(client, **options)
    assert message in caught.value.body["message"]


def test_a_chat_cannot_bring_its_own_template(client):
    with pytest.raises(openai.BadRequestError):
        client.chat.completions.create(
            model="fables", messages=CHAT, extra_body={"chat_template_kwargs": {"chat_template": "The"}}
        )


@pytest.mark.parametrize(("own", "start"), [(None, "[default]"), ({"bos_token": "[own]"}, "[own]")])
def test_a_chats_template_arguments_go_over_the_servers(folder, own, start):
    generator = SimpleNamespace(tokenizer=load_tokenizer(folder / "checkpoint"), max_length=64)
    request = msgspec.convert({"model": "m", "messages": CHAT, "chat_template_kwargs": own}, ChatRequest)
    assert Api(generator, "m", {"bos_token": "[default]"})._rendered(request).startswith(f"{start}<|user|>")


def test_the_operator_reads_requests_and_tokens_from_the_metrics(client, url):
    before = analysis.parse(requests.get(f"{url}/metrics").text)
    complete(client, max_tokens=5)
    after = analysis.parse(requests.get(f"{url}/metrics").text)
    assert after["success"] == before["success"] + 1
    assert after["token-le:inf"] >= before["token-le:inf"] + 4
    assert "le:inf" not in after


@pytest.mark.parametrize(
    ("flags", "message"),
    [([], "built for a simulated RNGD"), (["--simulate-npus", "--set=threads=2"], "do not apply")],
)
def test_what_cannot_be_honoured_is_refused(folder, flags, message, capsys):
    assert main(["serve", str(folder), "--port=0", *flags]) == 2
    assert message in capsys.readouterr().err
