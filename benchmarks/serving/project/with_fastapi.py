"""Serves the benchmark's model with FastAPI."""

import os

import uvicorn
from fastapi import FastAPI
from mlp import for_a_peer

app, scores = FastAPI(), for_a_peer()


@app.post("/infer")
def infer(request: dict):
    return {"scores": scores([request["inputs"][0]["data"]])[0]}


uvicorn.run(app, host="127.0.0.1", port=int(os.environ["PORT"]), log_level="error")
