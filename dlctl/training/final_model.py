"""Writes what a finished run hands to its user: the weights, and a pretrained run's model/."""

from __future__ import annotations

import shutil

from dlctl.errors import TrainingError
from dlctl.protocol.paths import TRAINED
from dlctl.records.folder import MODEL, MODEL_FOLDER
from dlctl.training.checkpoints.loading import load_fine_tuned
from dlctl.training.checkpoints.weights import save_weights
from dlctl.training.worker_state import WorkerState


def save_final_model(worker: WorkerState) -> None:
    """Write the trained model. The first worker calls this, or under sharding all workers."""
    runtime, config = worker.runtime, worker.runtime.config
    path = runtime.folder / TRAINED / MODEL
    save_weights(worker.engine.model, path, worker.sharded, worker.base_weights())
    if not config.pretrained or runtime.rank:
        return
    from dlctl.hf.saving import save_fine_tuned

    # An adapter has no place for label names, or for a base weight that a hook has changed.
    merge = config.pretrained.is_classifier or worker.frozen.names != worker.frozen.built.keys()
    partial = runtime.folder / f"{MODEL_FOLDER}.partial"
    try:
        shutil.rmtree(partial, ignore_errors=True)
        # A second model is mapped from the file, because the trained one may be sharded.
        model = load_fine_tuned(config, {MODEL: str(path)}, MODEL)
        save_fine_tuned(model, config.pretrained, partial, merge=merge)
        shutil.rmtree(path.with_name(MODEL_FOLDER), ignore_errors=True)
        partial.rename(path.with_name(MODEL_FOLDER))
    except OSError as error:
        hint = "free some space there, and resume the run"
        raise TrainingError(f"cannot write the model: {error}", hint) from None
    if not config.lora:  # The folder has the same weights.
        path.unlink()
