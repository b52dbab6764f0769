"""Serves the benchmark's model with Mosec."""

import os

import mosec
import orjson
from mlp import for_a_peer


class Inference(mosec.Worker):
    def __init__(self):
        self.scores = for_a_peer()

    def deserialize(self, body):
        return orjson.loads(body)["inputs"][0]["data"]

    def forward(self, rows):
        return self.scores(rows)

    def serialize(self, scores):
        return orjson.dumps({"scores": scores})


if __name__ == "__main__":
    server, workers = mosec.Server(), int(os.environ["WORKERS"])
    server.append_worker(Inference, workers, max_batch_size=32, max_wait_time=1, route="/infer")
    server.run()
