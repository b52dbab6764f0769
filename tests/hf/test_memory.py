"""The memory report of a pretrained run is for the longest batch that its data can give."""

import itertools
from pathlib import Path

import pytest
import torch

from dlctl.data.datasets import build_data_source
from dlctl.memory.accounting import pooling_if_roomy
from dlctl.memory.trace.sample_batches import DatasetBatches
from tests.memory.reports import report_of
from tests.support import tiny_models
from tests.support.tiny_models import chat, chats, write_chats


def test_no_batch_is_larger_than_the_traced_one(config_for, llama):
    unusual = [chat("red " * 60, "flat"), chat("", "stone " * 20)]
    write_chats(Path("a.jsonl"), [*chats(300), *unusual, *chats(300)])
    config = config_for(llama, "a.jsonl")
    source, traced = build_data_source(config, "train"), DatasetBatches(config).batch(8)
    pairs = itertools.combinations([*range(20), 300, 301], 2)
    batches = [source.batch(pair, seed=0) for pair in pairs]
    for name in ("input_ids", "labels"):
        assert traced[name].shape[1] == max(batch[name].shape[1] for batch in batches)


@pytest.mark.parametrize(
    ("lora", "data"), [({}, {}), (None, {}), ({}, {"pack": True})], ids=["LoRA", "whole", "packed"]
)
def test_the_trace_matches_real_steps(config_for, tmp_path, lora, data):
    model = tiny_models.save(tmp_path / "m", dtype=torch.bfloat16, hidden_size=128, vocab_size=2048)
    write_chats(Path("a.jsonl"), chats(40))
    config = config_for(model, "a.jsonl", lora=lora, data={"max_length": 128, **data})
    report = report_of(config.to_data(), verify=True)
    assert report.method == "trace"
    assert report.peak_bytes == pytest.approx(report.measured_peak_bytes, rel=0.03)


def test_inference_is_traced_from_the_data(config_for, llama):
    write_chats(Path("a.jsonl"), chats())
    report = report_of(
        {"model": {"pretrained": str(llama)}, "data": {"train": "a.jsonl"}}, mode="inference"
    )
    assert (report.method, report.by_type["parameter_gradients"]) == ("trace", 0)


@pytest.mark.parametrize(("budget", "pools"), [(64 << 30, True), (256 << 20, False)])
def test_freed_memory_is_kept_only_if_there_is_room(config_for, tmp_path, budget, pools):
    model = tiny_models.save(tmp_path / "m", hidden_size=1024, intermediate_size=1024)
    write_chats(Path("a.jsonl"), chats())
    [task] = report_of(config_for(model, "a.jsonl").to_data(), budget=budget).to_json()["tasks"]
    entry = pooling_if_roomy(task)
    assert (entry["pools_memory"], entry["required_bytes"] > task["required_bytes"]) == (
        pools,
        pools,
    )
