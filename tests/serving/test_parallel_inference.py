"""Tests `dlctl.ParallelInference` with real replicas."""

import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import psutil
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dlctl
from tests.support import wait_until
from tests.support.project import nets, served
from tests.support.project.served import EXIT, HANG, RAISE, SLOW, Moody, new_hold, rows, with_facts


@pytest.fixture(scope="module")
def model():
    return Moody().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def inference(model):
    options = {"workers": 2, "batch_limit": 8, "timeout": 5, "predict": with_facts}
    with dlctl.ParallelInference(lambda: model, **options) as inference:
        inference.output(rows(2))
        yield inference


def test_threads_and_asyncio_get_the_models_own_results_from_shared_batches(inference, model):
    requests = [rows(count=1 + n % 3) for n in range(40)] + [rows(count=30)]

    async def gathered():
        return await asyncio.gather(*map(inference.output_async, requests))

    with ThreadPoolExecutor(20) as pool:
        results = [*pool.map(inference.output, requests), *asyncio.run(gathered())]
    for request, result in zip(requests * 2, results, strict=True):
        assert_close(result["scores"], model(request))
    assert list(results[0]) == ["scores", "pid", "batch"]
    pids = {int(each["pid"][0]) for each in results}
    assert len(pids) == 2 and os.getpid() not in pids
    assert 3 < max(int(each["batch"].max()) for each in results[:40] + results[41:-1]) <= 8


@pytest.mark.parametrize(
    ("trigger", "words"),
    [(RAISE, "ValueError: the kettle is empty"), (EXIT, "tried on 3 replicas")],
)
def test_a_bad_request_fails_alone(inference, model, trigger, words):
    busy = [inference.submit(rows(SLOW, 8)) for _ in range(2)]
    requests = [rows(trigger if n == 3 else 0) for n in range(8)]
    futures = list(map(inference.submit, requests))
    with pytest.raises(dlctl.InferenceError, match=words):
        futures.pop(3).result()
    for request, future in zip(requests[:3] + requests[4:], futures, strict=True):
        assert_close(future.result().output["scores"], model(request))
    wait(busy)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_replica_is_replaced_and_its_request_retried(inference, number):
    def pids():
        return {int(inference.output(rows())["pid"]) for _ in range(4)}

    before = wait_until(lambda: len(found := pids()) == 2 and found)
    slow = inference.submit(rows(SLOW))
    for pid in before:
        os.kill(pid, number)
    assert int(slow.result().output["pid"]) not in before
    wait_until(lambda: len(pids()) == 2 and not any(map(psutil.pid_exists, before)))


def test_an_update_loses_no_request_and_bad_weights_are_refused(inference, model):
    state, request = model.state_dict(), rows()
    wrong = {
        "bias is missing": {"weight": state["weight"]},
        r"bias is \[4\]": state | {"bias": torch.zeros(4)},
        "bias is not finite": state | {"bias": state["bias"] / 0},
        "outputs are no longer finite": {k: torch.full_like(v, 3e38) for k, v in state.items()},
    }
    for words, weights in wrong.items():
        with pytest.raises(dlctl.SpecError, match=words):
            inference.update_model(weights)
    with ThreadPoolExecutor(1) as pool:
        updating = pool.submit(inference.update_model, state | {"bias": state["bias"] + 1})
        predictions = [inference.submit(request).result()]
        while not updating.done():
            predictions.append(inference.submit(request).result())
    predictions.append(inference.submit(request).result())
    assert updating.result() == inference.version == predictions[-1].version == 2
    for output, version in predictions:
        assert_close(output["scores"], model(request) + (version - 1))
    inference.update_model({f"_orig_mod.{name}": each for name, each in state.items()})


def test_replicas_share_the_first_weights_and_shutdown_answers_everyone():
    before = set(psutil.Process().children())
    inference = dlctl.ParallelInference(
        Moody,
        workers=2,
        inference_mode="SEQUENTIAL",
        queue_limit=3,
        predict=lambda *given: with_facts(*given) | {"noise": torch.rand(1)},
    )
    request = rows()
    first, second = (inference.output(request) for _ in range(2))
    assert (first["pid"] != second["pid"], first["scores"].equal(second["scores"])) == (True, True)
    assert first["noise"] != second["noise"]
    order, hold = new_hold()
    futures = [inference.submit(rows(HANG)), inference.submit(rows(order))]
    wait_until(hold.exists)
    futures += [inference.submit(rows()) for _ in range(4)]
    wait(futures[-1:])
    hold.unlink()
    inference.shutdown(timeout=2)
    errors = [future.exception(0) and type(future.exception()) for future in futures]
    assert errors == [dlctl.UnavailableError, *[None] * 4, dlctl.QueueFullError]
    assert futures[2].result().output["batch"] == 1
    with pytest.raises(dlctl.UnavailableError, match="shut down"):
        inference.output(request)
    assert set(psutil.Process().children()) == before
    assert not psutil.pid_exists(int(first["pid"]))


def in_place(model, **options):
    return dlctl.ParallelInference(model, inference_mode="inplace", **options)


def test_in_place_runs_here_and_leaves_the_callers_model_alone(model):
    with in_place(model, workers=2, predict=with_facts, timeout=0.5) as inference:
        assert inference.output(rows().numpy())["pid"] == os.getpid()
        inference.update_model(other := Moody().eval())
        assert_close(inference.output(request := rows())["scores"], other(request))
        assert not model.bias.equal(other.bias)
        with pytest.raises(dlctl.InferenceError, match=r"no answer in 0\.5s"):
            inference.output(rows(HANG))
        assert_close(inference.output(request)["scores"], other(request))


def test_several_inputs_nested_outputs_and_hugging_face():
    with in_place(pair := nets.TwoInputs()) as inference:
        left, right = rows(count=2), rows(count=2)
        assert_close(inference.output(left, right=right), pair(left, right))
    with in_place(lstm := nn.LSTM(5, 2, batch_first=True)) as inference:
        assert_close(inference.output(left[None]), lstm(left[None]))
    with in_place(bert := served.tiny_bert().eval(), batch_limit=2) as inference:
        batch = {"input_ids": torch.randint(7, (3, 4)), "attention_mask": torch.ones(3, 4)}
        assert_close(inference.output(batch), {"logits": bert(**batch).logits})


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: dlctl.ParallelInference(Moody, batch_limit=0), "batch_limit"),
        (lambda: dlctl.ParallelInference(Moody, load_balance="fifi"), "did you mean fifo"),
        (lambda: dlctl.ParallelInference(dict), "gave a dict"),
        (lambda: dlctl.ParallelInference(nets.lazy), "lazy layers"),
    ],
)
def test_bad_settings(call, words):
    with pytest.raises(dlctl.SpecError, match=words):
        call()


def test_a_callback_cannot_block_the_event_loop(inference):
    errors = []

    def wait_for_another(_):
        with pytest.raises(dlctl.SpecError, match="use submit") as caught:
            inference.output(rows())
        errors.append(caught.value)

    order, hold = new_hold()
    inference.submit(rows(order)).add_done_callback(wait_for_another)
    wait_until(hold.exists)
    hold.unlink()
    assert wait_until(lambda: errors, 10)


def test_lists_of_numbers_become_one_tensor(model):
    with in_place(model, predict=lambda model, rows: model(rows).tolist()) as inference:
        assert_close(inference.output(request := rows(count=3)), model(request))


def test_bad_inputs(inference):
    for inputs in [(), (torch.tensor(1),), (rows(), rows(count=2)), (rows(count=0),), ("text",)]:
        with pytest.raises(dlctl.SpecError, match=r"rows|is a str"):
            inference.output(*inputs)


class Shifted(nn.Embedding):
    """An embedding that shifts its indices, as some learned position tables do."""

    def forward(self, ids):
        return super().forward(ids - 100)


@pytest.mark.parametrize(
    ("table", "good", "bad", "found"),
    [
        (nn.Embedding(4, 2), [0, 3], [0, 4], 4),
        (nn.EmbeddingBag(4, 2), [0, 3], [-1, 3], -1),
        (Shifted(4, 2), [100, 103], [2, 100], -98),
    ],
)
def test_an_index_outside_an_embedding_is_named(table, good, bad, found):
    with in_place(nn.ModuleDict({"words": table}), predict=lambda m, x: m.words(x)) as inference:
        with pytest.raises(
            dlctl.InferenceError, match=f"index {found} .* words, which takes 0 to 3"
        ):
            inference.output([bad])
        assert_close(inference.output([good]), table(torch.tensor([good])))


def test_the_index_check_leaves_a_compiled_model_in_one_graph():
    def predict(model, ids):
        return torch.compile(model, backend="eager", fullgraph=True)(ids)

    with in_place(model := nn.Sequential(nn.Embedding(4, 2)), predict=predict) as inference:
        assert_close(inference.output([[3]]), model(torch.tensor([[3]])))
