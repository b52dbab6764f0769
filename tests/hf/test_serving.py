"""`dlctl serve` answers OpenAI's client for a language model, and takes text for a classifier."""

import re
import secrets
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import peft
import psutil
import pytest
import torch
import transformers
import tritonclient.http as triton

from tests.support import PROJECT, command, tiny_models, wait_until
from tests.support.serving import QUICK, serve
from tests.support.tiny_models import chat, chats, labelled_texts, write_chats, write_csv

pytestmark = [pytest.mark.processes, pytest.mark.slow]

QUESTION = chat("red green", "")[:1]
TOKEN = "let-me-in"


def trained(cluster, place, settings):
    run = cluster.train(1, settings)
    assert run.error is None, run.error
    folder = shutil.copytree(run.folder.path, place / "run")
    shutil.copytree(PROJECT, folder / "code")
    return folder


@pytest.fixture(scope="module")
def chat_run(local_cluster, tmp_path_factory):
    place = tmp_path_factory.mktemp("chat")
    # With no end token, an answer goes on for as long as the request allows.
    model = tiny_models.save(place / "base", max_position_embeddings=1 << 15, eos_token_id=339)
    data = {"train": str(write_chats(place / "chats.jsonl", chats())), "max_length": 64}
    return trained(
        local_cluster, place, {"model": {"pretrained": str(model)}, "lora": {}, "data": data}
    )


@pytest.fixture(scope="module")
def server(chat_run):
    with serve(
        chat_run,
        "--port=0",
        "--queue-limit=2",
        "--batch-limit=4",
        env={"DLCTL_TOKEN": TOKEN} | own_mark(),
    ) as server:
        server.ask = lambda *arguments, ask=server.ask: ask(
            *arguments, Authorization=f"Bearer {TOKEN}"
        )
        yield server


def own_mark():
    return {"TEST_SERVER": secrets.token_hex(8)}


def client_of(server, key=TOKEN):
    return openai.OpenAI(base_url=f"http://{server.address}/v1", api_key=key, max_retries=0)


def generated(run, inputs, count):
    words = transformers.AutoTokenizer.from_pretrained(run / "model")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run / "model")
    tokens = model.generate(input_ids=torch.tensor([inputs]), max_new_tokens=count, do_sample=False)
    return words.decode(tokens[0, len(inputs) :], skip_special_tokens=True)


def answer(client, **options):
    options = {"model": "test", "messages": QUESTION, "max_tokens": 8} | options
    return client.chat.completions.create(**options)


def endless(client):
    stream = answer(client, max_tokens=8000, stream=True, temperature=0)
    next(stream)
    return stream


def engines_of(server):
    """The agent leaves the server's process tree, so its engines are found by their environment."""

    def is_ours(process):
        is_engine = any(
            word.endswith("transformers_server.py") for word in process.info["cmdline"] or ()
        )
        return is_engine and process.environ().get("TEST_SERVER") == mark

    mark = psutil.Process(server.process.pid).environ()["TEST_SERVER"]
    return list(filter(is_ours, psutil.process_iter(["cmdline"])))


def test_chat_gives_what_peft_generates(server, chat_run):
    client, words = client_of(server), tiny_models.tokenizer()
    prompt = words.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    expected, reply = generated(chat_run, prompt, 8), answer(client)
    assert (reply.model, reply.choices[0].message.content) == ("test", expected)
    chunks = list(answer(client, stream=True))
    assert {chunk.model for chunk in chunks} == {"test"}
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert streamed.strip("\ufffd") == expected.strip("\ufffd")
    assert "continuous batching" in server.said and "memory: fits" in server.said


def test_completions_and_models(server, chat_run):
    client = client_of(server)
    reply = client.completions.create(model="test", prompt="red stone", max_tokens=5)
    assert reply.choices[0].text == generated(
        chat_run, tiny_models.tokenizer()("red stone")["input_ids"], 5
    )
    assert (
        [model.id for model in client.models.list()]
        == [client.models.retrieve("test").id]
        == ["test"]
    )


def test_a_stop_string_ends_the_answer(server):
    client = client_of(server)
    whole = answer(client, max_tokens=40).choices[0].message.content
    stop = re.search("[ -~]{2}", whole[3:])[0]
    expected, options = whole.partition(stop)[0], {"max_tokens": 40, "stop": ["never", stop]}
    [choice] = answer(client, **options).choices
    assert (choice.message.content, choice.finish_reason) == (expected, "stop")
    chunks = [chunk.choices[0] for chunk in answer(client, **options, stream=True)]
    assert "".join(each.delta.content or "" for each in chunks) == expected
    assert chunks[-1].finish_reason == "stop"


def test_a_temperature_samples(server):
    replies = {
        answer(client_of(server), temperature=2).choices[0].message.content for _ in range(4)
    }
    assert len(replies) > 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": "other"}, openai.NotFoundError, "this is test"),
        ({"messages": []}, openai.BadRequestError, "messages must be a list"),
        ({"max_tokens": 0}, openai.BadRequestError, "a count from 1"),
        ({"n": 2}, openai.BadRequestError, "one request for each answer"),
        ({"temperature": -1}, openai.BadRequestError, "expected 0 to 2"),
        ({"messages": chat("é" * 9000, "")[:1]}, openai.BadRequestError, "takes at most"),
        ({"extra_body": {"nonsense": 1}}, openai.BadRequestError, "nonsense"),
        ({"extra_body": {"generation_config": "{}"}}, openai.BadRequestError, "cannot be set"),
        ({"messages": chat([{"type": "image_url"}], "")[:1]}, openai.BadRequestError, "not text"),
    ],
)
def test_a_bad_request(server, options, error, message):
    with pytest.raises(error, match=message):
        answer(client_of(server), **options)


def test_only_health_needs_no_token(server):
    with pytest.raises(openai.AuthenticationError):
        answer(client_of(server, key="wrong"))
    assert server.send("/health").getresponse().status == 200
    [engine] = engines_of(server)
    assert not [each for each in engine.net_connections("inet") if each.status == "LISTEN"]


def test_the_queue_has_a_limit_and_a_client_that_leaves_stops_its_generation(server):
    client, [engine] = client_of(server), engines_of(server)
    streams = [endless(client) for _ in range(4)]
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(answer, client) for _ in range(2)]
        wait_until(lambda: server.metric("dlctl_queue_requests") == 2)
        with pytest.raises(openai.InternalServerError, match="2 requests are waiting"):
            answer(client)
        for stream in streams:
            stream.close()
        assert all(each.result().choices for each in waiting)
    wait_until(lambda: server.metric('dlctl_requests_total{code="499"}') == 4)
    assert server.metric("dlctl_running_requests") == 0
    # Generating 8,000 tokens would keep the engine busy for much longer than this waits.
    wait_until(lambda: all(p.cpu_percent(0.3) < 15 for p in engine.children()), 8)


def test_a_killed_engine_ends_its_streams_and_is_started_again(server):
    client, [engine] = client_of(server), engines_of(server)
    stream, children = endless(client), engine.children()
    engine.kill()
    with pytest.raises(openai.APIError, match="engine"):
        list(stream)
    assert answer(client).choices  # It waits in the queue for the new engine.
    assert server.metric("dlctl_replicas_lost_total") == 1
    assert not psutil.wait_procs(children, 5)[1]


def test_a_hung_engine_is_replaced_and_nothing_outlives_the_server(chat_run):
    with serve(chat_run, *QUICK, "--timeout=1s", env=own_mark()) as server:
        [engine] = engines_of(server)
        for child in engine.children():
            child.send_signal(signal.SIGSTOP)
        with pytest.raises(openai.InternalServerError, match="no replica"):
            answer(client_of(server))
        assert "gave no answer" in server.said
        wait_until(lambda: "is serving again" in server.said, 120)
        assert answer(client_of(server)).choices
        [replaced] = engines_of(server)
    assert not psutil.wait_procs([engine, replaced], 20)[1]


def test_a_model_that_cannot_be_batched_is_served_one_request_at_a_time(local_cluster, tmp_path):
    model = tiny_models.save(tmp_path / "base", "mamba")
    data = {"train": str(write_chats(tmp_path / "chats.jsonl", chats(4))), "max_length": 64}
    run = trained(
        local_cluster,
        tmp_path,
        {"model": {"pretrained": str(model)}, "data": data, "optimizer.args.lr": 1e-4},
    )
    shutil.rmtree(model)  # The run has all that it needs.
    with serve(run, *QUICK) as server:
        assert answer(client_of(server)).usage.completion_tokens
        assert "engine   transformers, one request at a time" in server.said


def test_a_vllm_that_does_not_start_is_reported_with_its_output(chat_run, tmp_path):
    (tmp_path / "vllm/entrypoints/cli").mkdir(parents=True)
    (tmp_path / "vllm/entrypoints/cli/main.py").write_text(
        "import sys; sys.exit(f'no {sys.argv[1]}')"
    )
    flags = ["--engine=vllm", *QUICK, f"--env=PYTHONPATH={tmp_path}"]
    outcome = command.dlctl("serve", chat_run, *flags, cwd=tmp_path)
    assert (outcome.code, "vLLM did not start: no serve" in outcome.stderr) == (4, True), outcome


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        (["--engine=vllm", "--no-memory-check"], 2, "has no vllm"),
        (["--http-processes=2"], 2, "not for a language model"),
        (["--inference-mode=inplace"], 2, "no effect on a language model"),
        (["--set=cluster.defaults.memory=600MiB", "--batch-limit=512"], 3, "--batch-limit"),
    ],
)
def test_serving_is_refused(chat_run, flags, code, message):
    outcome = command.dlctl("serve", chat_run, "--port=0", *flags, cwd=chat_run.parent)
    assert (outcome.code, message in outcome.stderr) == (code, True), outcome


@pytest.mark.parametrize("lora", [{}, None], ids=["LoRA", "all weights"])
def test_a_classifier_takes_text(local_cluster, bert, tmp_path, lora):
    labels = ["blue", "green", "red"]
    model = {"pretrained": str(bert), "task": "sequence-classification", "labels": labels}
    data = {"train": str(write_csv(tmp_path / "a.csv", labelled_texts())), "max_length": 64}
    run = trained(local_cluster, tmp_path, {"model": model, "lora": lora, "data": data})
    texts = ["red stone", "green é", "blue " * 500]
    classify = transformers.pipeline("text-classification", str(run / "model"), device="cpu")
    expected = classify(texts, truncation=True, max_length=64)
    with serve(run, "--port=0") as server:
        given = triton.InferInput("text", [3], "BYTES")
        given.set_data_from_numpy(np.array(texts, object))
        reply = triton.InferenceServerClient(server.address).infer("test", [given])
    assert [each.decode() for each in reply.as_numpy("label")] == [e["label"] for e in expected]
    assert reply.as_numpy("scores").max(1) == pytest.approx(
        [e["score"] for e in expected], abs=1e-5
    )
