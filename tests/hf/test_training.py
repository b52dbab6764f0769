"""A pretrained run learns what plain transformers and peft learn, however it is spread and hit."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import dlctl
from dlctl.errors import SpecError
from dlctl.hf.model import build_pretrained, build_unfilled
from dlctl.training.checkpoints.storage import read_part
from tests.support import PROJECT, tiny_models
from tests.support.local_cluster import LocalCluster
from tests.support.tiny_models import chats, labelled_texts, plain_batch, write_chats, write_csv

pytestmark = pytest.mark.processes

LORA = {"lora": {"rank": 4, "alpha": 8}}
LABELS = ["blue", "green", "red"]
SHARDED = pytest.param(2, {"sharding.over": "all"}, {}, marks=pytest.mark.sharding, id="sharded")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    preload = ("datasets", "peft", "dlctl.hf.model", "transformers.models.llama.modeling_llama")
    with LocalCluster(tmp_path_factory.mktemp("cluster"), preload=preload) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_chats(folder / "chats.jsonl", chats())
    write_csv(folder / "texts.csv", labelled_texts())
    return folder


@pytest.fixture
def chat_run(llama, data):
    files = {"train": str(data / "chats.jsonl"), "shuffle": False, "max_length": 64}
    return {"model": {"pretrained": str(llama)}, "data": files}


@pytest.fixture
def classifier_run(bert, data):
    model = {"pretrained": str(bert), "task": "sequence-classification", "labels": LABELS}
    files = {"train": str(data / "texts.csv"), "shuffle": False, "max_length": 64}
    return {"model": model, "data": files}


def train_plainly(model, batches):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for batch in batches * 2:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return model.eval()


def plain_chat_model(folder, has_lora):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if has_lora:
        lora = peft.LoraConfig(
            task_type="CAUSAL_LM", r=4, lora_alpha=8, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, lora)
    words = tiny_models.tokenizer()
    return train_plainly(model, [plain_batch(words, chats()[n : n + 8]) for n in (0, 8)])


def assert_same_logits(folder, expected, loader=transformers.AutoModelForCausalLM):
    tokens = torch.arange(3, 30)[None]
    found = loader.from_pretrained(folder)(input_ids=tokens).logits
    torch.testing.assert_close(found, expected(input_ids=tokens).logits, atol=2e-4, rtol=1e-4)


def finished(run):
    assert run.error is None, f"{run.error}\n{run.error.traceback}"
    if not run.folder.code.exists():
        shutil.copytree(PROJECT, run.folder.code)
    return run.folder


def saved_weights(folder):
    last = max(folder.checkpoints.glob("step-*"))
    return {name for part in last.glob("shard-*.safetensors") for name in read_part(part)["model"]}


AVERAGING = {"strategy": {"kind": "parameter-averaging", "averaging_frequency": 1}}


@pytest.mark.parametrize(
    ("workers", "changes", "jobs"),
    [
        pytest.param(2, {}, {}, id="all-reduce"),
        pytest.param(1, {"training.accumulate": 2, "cache.default": "none"}, {}, id="recomputed"),
        pytest.param(2, AVERAGING, {}, id="averaging"),
        pytest.param(
            2, {"strategy": {"kind": "parameter-server", "mode": "sync"}}, {"ps": 2}, id="ps"
        ),
        SHARDED,
    ],
)
def test_lora_averages_its_loss_by_token(cluster, llama, chat_run, workers, changes, jobs):
    folder = finished(cluster.train(workers, chat_run | LORA | changes, **jobs))
    expected = plain_chat_model(llama, has_lora=True)
    assert_same_logits(folder.model_folder, expected, peft.AutoPeftModelForCausalLM)
    assert saved_weights(folder) == {n for n, p in expected.named_parameters() if p.requires_grad}


def test_lora_streams_its_adapters_alone(cluster, llama, chat_run):
    """With a round of one step and SGD, only int8's rounding differs from one process."""
    strategy = {"kind": "parameter-averaging", "averaging_frequency": 1, "compression": "int8"}
    changes = {"strategy": strategy, "checkpoint": {"every": 1, "keep": 100}}
    folder = finished(cluster.train(2, chat_run | LORA | changes))
    expected = plain_chat_model(llama, has_lora=True)
    trained = peft.AutoPeftModelForCausalLM.from_pretrained(folder.model_folder).state_dict()
    for name, weight in ((n, p) for n, p in expected.named_parameters() if p.requires_grad):
        assert (trained[name] - weight).abs().max() < 0.02 * weight.abs().max()
    assert saved_weights(folder) == {n for n, p in expected.named_parameters() if p.requires_grad}
    assert load_file(folder.model).keys() == saved_weights(folder)
    assert transformers.AutoTokenizer.from_pretrained(folder.model_folder).chat_template


@pytest.mark.parametrize(("workers", "changes", "jobs"), [(2, {}, {}), SHARDED])
def test_all_weights(cluster, llama, chat_run, workers, changes, jobs):
    folder = finished(cluster.train(workers, chat_run | changes))
    assert_same_logits(folder.model_folder, plain_chat_model(llama, has_lora=False))
    assert transformers.AutoConfig.from_pretrained(folder.model_folder).use_cache
    assert not folder.model.exists()


@pytest.mark.sharding
@pytest.mark.parametrize("lora", [LORA, {}], ids=["LoRA", "all weights"])
def test_a_half_precision_checkpoint_trains_alike_when_sharded(cluster, chat_run, tmp_path, lora):
    chat_run["model"]["pretrained"] = str(tiny_models.save(tmp_path, dtype=torch.bfloat16))
    runs = [cluster.train(2, chat_run | lora | {"sharding.over": over}) for over in ("none", "all")]
    name = "adapter_model.safetensors" if lora else "model.safetensors"
    whole, sharded = (load_file(finished(run).model_folder / name) for run in runs)
    assert {each.dtype for each in whole.values()} == {torch.float32}
    torch.testing.assert_close(sharded, whole, atol=2e-3 if lora else 1e-5, rtol=0)


@pytest.mark.parametrize(
    ("stored", "dtype", "lora", "expected"),
    [
        (torch.bfloat16, "auto", {}, torch.bfloat16),
        (torch.bfloat16, "float32", {}, torch.float32),
        (torch.float32, "float16", {}, torch.float16),
        (torch.float32, "bfloat16", None, torch.bfloat16),
    ],
)
def test_the_weights_have_the_models_dtype(config_for, tmp_path, stored, dtype, lora, expected):
    folder = tiny_models.save(tmp_path / "model", dtype=stored)
    model = build_pretrained(config_for(folder, "data.py:tokens", dtype=dtype, lora=lora))
    assert {p.dtype for name, p in model.named_parameters() if "lora_" not in name} == {expected}


def test_the_adapters_have_loras_dropout(config_for, llama):
    model = build_pretrained(config_for(llama, "data.py:tokens", lora={"dropout": 0.25}))
    assert {each.p for each in model.modules() if isinstance(each, torch.nn.Dropout)} == {0.25}


def test_an_unfilled_model_takes_no_memory(config_for, tmp_path):
    import psutil

    def build(**size):
        folder = tiny_models.save(tmp_path / str(len(size)), dtype=torch.bfloat16, **size)
        config = config_for(folder, "data.py:tokens")
        before = psutil.Process().memory_info().rss
        unfilled = build_unfilled(config)
        return unfilled.model, psutil.Process().memory_info().rss - before

    build()
    model, growth = build(hidden_size=512, intermediate_size=1 << 15, num_hidden_layers=1)
    assert growth < 0.1 * sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize(("workers", "changes", "jobs"), [(2, {}, {}), SHARDED])
def test_a_killed_worker_changes_nothing(cluster, chat_run, tmp_path, workers, changes, jobs):
    settings = chat_run | changes | {"lora": {"dropout": 0.1}, "data.pack": True}
    settings |= {
        "recovery": {"host_timeout": "5s"},
        "checkpoint.every": 1,
        "training.batch_size": 1,
    }
    kill = {"do": "die", "mark": str(tmp_path / "mark"), "rank": 1, "step": 3}
    hit = cluster.train(2, settings | {"hooks": [{"factory": "watchers.py:At", "args": kill}]})
    calm = cluster.train(2, settings)
    assert hit.state.restarts == 1
    torch.testing.assert_close(hit.weights, calm.weights, atol=1e-6, rtol=0)


@pytest.mark.parametrize("lora", [LORA, {}], ids=["LoRA", "all weights"])
def test_a_classifier_loads_with_its_labels(cluster, bert, classifier_run, lora):
    folder = finished(cluster.train(2, classifier_run | lora))
    torch.manual_seed(0)
    auto = transformers.AutoModelForSequenceClassification
    model = auto.from_pretrained(bert, num_labels=3)
    if lora:  # The pooler is not in a masked language model's files, and so must be trained.
        whole = ["classifier", "bert.pooler.dense"]
        settings = {
            "r": 4,
            "lora_alpha": 8,
            "target_modules": "all-linear",
            "modules_to_save": whole,
        }
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", **settings))
    words, batches = transformers.AutoTokenizer.from_pretrained(folder.model_folder), []
    for start in (0, 8, 16):
        texts, labels = zip(*labelled_texts()[start : start + 8], strict=True)
        batch = words(list(texts), padding=True, return_tensors="pt")
        batches.append({**batch, "labels": torch.tensor(list(map(LABELS.index, labels)))})
    assert_same_logits(folder.model_folder, train_plainly(model, batches), auto)
    assert auto.from_pretrained(folder.model_folder).config.id2label == dict(enumerate(LABELS))


@pytest.mark.parametrize(("workers", "changes", "jobs"), [(1, {}, {}), SHARDED])
def test_a_half_precision_decoder_becomes_a_classifier(
    cluster, classifier_run, tmp_path, workers, changes, jobs
):
    classifier_run["model"]["pretrained"] = str(tiny_models.save(tmp_path, dtype=torch.bfloat16))
    settings = {"optimizer": {"args": {"lr": 0.02}}, "training.epochs": 8}
    folder = finished(cluster.train(workers, classifier_run | LORA | changes | settings))
    classify = transformers.pipeline("text-classification", str(folder.model_folder), device="cpu")
    texts, labels = zip(*labelled_texts(), strict=True)
    assert tuple(each["label"] for each in classify(list(texts))) == labels


@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
def test_an_adapter_on_a_tied_layer_is_merged_into_that_layer_alone(
    cluster, chat_run, tmp_path, layer
):
    folder = finished(cluster.train(1, chat_run | {"lora": {"targets": [layer]}}))
    merged = dlctl.export_model(folder.path, tmp_path, merge=True).path
    assert_same_logits(merged, peft.AutoPeftModelForCausalLM.from_pretrained(folder.model_folder))


def test_the_best_weights_are_exported_merged(cluster, llama, chat_run, tmp_path):
    scored = {
        "data.eval": chat_run["data"]["train"],
        "checkpoint.best": {"metric": "eval_loss", "mode": "min"},
    }
    folder = finished(cluster.train(2, chat_run | LORA | scored, evaluator=1))
    assert load_file(folder.best).keys() == load_file(folder.model).keys()
    result = dlctl.export_model(folder.path, tmp_path / "out", weights="best", merge=True)
    assert (result.kind, "adapter_config.json" in result.files) == ("transformers", False)
    assert_same_logits(result.path, plain_chat_model(llama, has_lora=True))
    with pytest.raises(SpecError, match="is not empty"):
        dlctl.export_model(folder.path, tmp_path / "out")


@pytest.mark.sharding
def test_a_stopped_sharded_run_is_exported_from_its_checkpoint(cluster, llama, chat_run, tmp_path):
    run = cluster.train(2, chat_run | LORA | {"sharding.over": "all"})
    folder = finished(run)
    events = folder.events.read_text().splitlines(keepends=True)
    folder.events.write_text("".join(events[:-1]))
    result = dlctl.export_model(folder.path, tmp_path / "out")
    assert (result.kind, result.weights.startswith("checkpoint")) == ("peft", True)
    expected = plain_chat_model(llama, has_lora=True)
    assert_same_logits(result.path, expected, peft.AutoPeftModelForCausalLM)


def test_a_factorys_peft_model_is_exported(cluster, llama, chat_run, tmp_path):
    own = {
        "model": {"factory": "adapted.py:build", "args": {"folder": str(llama)}},
        "data": {"train": "adapted.py:tokens", "shuffle": False},
    }
    folder = finished(cluster.train(1, own))
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(
        dlctl.export_model(folder.path, tmp_path / "out").path
    )
    found = {k: v for k, v in adapted.state_dict().items() if "lora" in k}
    torch.testing.assert_close(found, {k: load_file(folder.model)[k] for k in found})
    assert found and (tmp_path / "out/tokenizer.json").exists()


def test_any_other_model_is_exported_as_a_state_dict(cluster, tmp_path):
    folder = finished(cluster.train(1))
    assert dlctl.export_model(folder.path, tmp_path).files == ["model.safetensors"]
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), load_file(folder.model))
