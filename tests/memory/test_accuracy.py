"""These tests compare the report's peak with the allocator's.

benchmarks/memory/accuracy.py does the same for every model in the zoo.
"""

from dataclasses import replace

import pytest
import torch

from dlctl.model.activations.policy import apply_cache_settings
from dlctl.spec.run.activations import CacheSettings
from tests.memory import unusual_models, zoo
from tests.memory.reference_steps import inference_step, training_step, true_peak
from tests.memory.reports import NUMBERS, report_of, settings_of, unusual_settings


def near(truth):
    return pytest.approx(truth, rel=0.01)


@pytest.mark.parametrize("name", ["cnn", "lstm", "vae", "nn.Transformer"])
def test_training_and_inference(name):
    case = replace(zoo.CASES[name], batch_size=zoo.CASES[name].batch_size // 4)
    run = settings_of(name, {"batch_size": case.batch_size})
    training, inference = (report_of(run, mode=mode) for mode in ("training", "inference"))
    assert training.method == inference.method == "trace"
    assert training.peak_bytes == near(true_peak(lambda: training_step(case.model(), case.batch())))
    assert inference.peak_bytes == near(
        true_peak(lambda: inference_step(case.model(), case.batch()))
    )


@pytest.mark.parametrize("name", ["mlp with batch norm", "llama"])
def test_mixed_cache_modes(name):
    case = replace(zoo.CASES[name], batch_size=zoo.CASES[name].batch_size // 4)

    def make_step():
        model = case.model()
        apply_cache_settings(model, CacheSettings(layers=case.mixed_cache), torch.device("cpu"))
        return training_step(model, case.batch())

    run = settings_of(name, {"batch_size": case.batch_size}, cache={"layers": case.mixed_cache})
    report = report_of(run)
    assert report.peak_bytes == near(true_peak(make_step))


@pytest.mark.parametrize(
    ("training", "optimizer", "args"),
    [
        ({"precision": "bf16"}, "AdamW", {}),
        ({"accumulate": 3, "clip_norm": 1.0}, "SGD", {"momentum": 0.9}),
        ({}, "Adam", {"fused": True, "amsgrad": True}),
        ({}, "RMSprop", {"foreach": True}),
        ({}, "Adafactor", {}),
    ],
)
def test_the_runs_own_optimizer_precision_and_accumulation(training, optimizer, args):
    case = zoo.Case(zoo.mlp, zoo.labelled(128), 256, {"width": 128})

    def make_step():
        model = case.model()
        options = {**training, "precision": torch.bfloat16 if "precision" in training else None}
        made = getattr(torch.optim, optimizer)(model.parameters(), **args)
        return training_step(model, case.batch(), made, **options)

    settings = settings_of(
        "mlp", training, optimizer={"factory": f"torch.optim:{optimizer}", "args": args}
    )
    settings["model"] = {"factory": "tests.memory.zoo:mlp", "args": case.args}
    assert report_of(settings).peak_bytes == near(true_peak(make_step))


@pytest.mark.parametrize("name", unusual_models.MODELS)
def test_unusual_models(name):
    def make_step():
        model, batch = unusual_models.build(name), [torch.randn(512, 64), torch.randint(10, (512,))]
        return training_step(model, batch, torch.optim.SGD(model.parameters()))

    report = report_of(unusual_settings(name))
    assert report.peak_bytes == near(true_peak(make_step))
    assert report.method == ("real steps" if name in unusual_models.UNTRACEABLE else "trace")
    assert any("real steps were measured" in text for text in report.assumptions) == (
        name in unusual_models.UNTRACEABLE
    )


def test_real_steps_at_small_batches_are_extrapolated_to_a_large_one(monkeypatch):
    monkeypatch.setattr("dlctl.memory.trace.measure._QUICK_BYTES", 1 << 20)

    def make_step():
        model = unusual_models.build("numpy")
        batch = [torch.randn(8192, 64), torch.randint(10, (8192,))]
        return training_step(model, batch, torch.optim.SGD(model.parameters()))

    report = report_of(unusual_settings("numpy", 8192))
    assert any("with batches of" in text for text in report.assumptions)
    assert report.peak_bytes == near(true_peak(make_step))


def test_real_steps_count_what_kernels_hold_for_nested_tensors():
    truth = true_peak(
        lambda: inference_step(unusual_models.padded_encoder(), [torch.randn(64, 64), None])
    )
    settings = {
        **unusual_settings("tied", 64),
        "model": "tests.memory.unusual_models:padded_encoder",
    }
    report = report_of(settings, mode="inference")
    assert (report.method, report.peak_bytes) == ("real steps", near(truth))


@pytest.mark.parametrize("args", [{}, {"need_weights": False}, {"average_attn_weights": False}])
def test_fused_attention_in_inference(args):
    truth = true_peak(
        lambda: inference_step(unusual_models.self_attention(**args), [torch.randn(64, 64), None])
    )
    model = {"factory": "tests.memory.unusual_models:self_attention", "args": args}
    report = report_of({**unusual_settings("tied", 64), "model": model}, mode="inference")
    assert (report.method, report.peak_bytes) == ("trace", near(truth))


def test_a_recomputed_layer_may_read_its_mask():
    settings = {**unusual_settings("tied"), "model": "tests.memory.unusual_models:masked"}
    report = report_of({**settings, "cache": {"layers": {"part": "none"}}}, verify=True)
    assert (report.method, report.peak_bytes) == ("trace", near(report.measured_peak_bytes))


def test_layer_drop_is_traced_in_the_step_that_drops_nothing():
    def make_step():
        model = unusual_models.dropping_layers(0)
        batch = [torch.randn(512, 64), torch.randint(10, (512,))]
        return training_step(model, batch, torch.optim.SGD(model.parameters()))

    model = {"factory": "tests.memory.unusual_models:dropping_layers", "args": {"rate": 0.5}}
    report = report_of({**unusual_settings("tied"), "model": model})
    assert report.peak_bytes == near(true_peak(make_step))
    assert any("values that were random" in text for text in report.assumptions)


def test_verify_measures_what_the_allocator_held():
    case = zoo.CASES["mlp"]
    truth = true_peak(lambda: training_step(case.model(), case.batch()))
    assert report_of(settings_of("mlp"), verify=True).measured_peak_bytes == near(truth)


def test_inference_calls_predict():
    def make_step():
        model, x = unusual_models.build("tied").eval(), torch.randn(512, 64)
        return lambda: unusual_models.twice(model, x)

    settings = {**unusual_settings("tied"), "predict": "tests.memory.unusual_models:twice"}
    assert report_of(settings, mode="inference").peak_bytes == near(true_peak(make_step))


def test_weights_from_a_file(tmp_path):
    torch.save(
        unusual_models.with_part(torch.nn.Linear(256, 256)).state_dict(), tmp_path / "weights.pt"
    )
    model = {
        "factory": "tests.memory.unusual_models:from_file",
        "args": {"path": str(tmp_path / "weights.pt")},
    }
    report = report_of({"model": model, "example": NUMBERS}, verify=True)
    assert report.method == "trace"
    assert report.peak_bytes == near(report.measured_peak_bytes)


def test_from_pretrained_with_weights_that_are_converted(tmp_path):
    zoo.CASES["bert"].model().bfloat16().save_pretrained(tmp_path)
    loading = {"factory": "tests.memory.unusual_models:pretrained", "args": {"path": str(tmp_path)}}
    loaded, fresh = (
        report_of({**settings_of("bert"), "model": loading}),
        report_of(settings_of("bert")),
    )
    assert loaded.method == "trace"
    assert loaded.by_type == pytest.approx(fresh.by_type, rel=0.001, abs=4096)


@pytest.mark.parametrize(
    ("model", "collate", "step"),
    [
        ("Recurrent", "pad", None),
        ("PackedRecurrent", "pad_with_lengths", None),
        ("Recurrent", "time_major", "tests.memory.unusual_models:time_major_step"),
    ],
)
def test_lengths_that_vary_are_traced_at_their_maximum(model, collate, step):
    def make_step():
        longest = [(torch.ones(90, dtype=torch.int64), 1)] * 32
        together = unusual_models.pad if step else getattr(unusual_models, collate)
        return training_step(getattr(zoo, model)(), together(longest))

    data = {
        "train": "tests.memory.unusual_models:sentences",
        "collate": f"tests.memory.unusual_models:{collate}",
    }
    report = report_of({"model": f"tests.memory.zoo:{model}", "data": data, "step": step})
    assert "lengths vary, and were traced at the longest of all 2,000" in report.assumptions
    assert report.peak_bytes == near(true_peak(make_step))
