"""Serves the benchmark's model with LitServe."""

import os

import litserve
from mlp import for_a_peer


class Api(litserve.LitAPI):
    def setup(self, device):
        self.scores = for_a_peer()

    def decode_request(self, request):
        return request["inputs"][0]["data"]

    def batch(self, rows):
        return rows

    def predict(self, rows):
        return self.scores(rows)

    def encode_response(self, scores):
        return {"scores": scores}


if __name__ == "__main__":
    api = Api(max_batch_size=32, batch_timeout=0.001, api_path="/infer")
    litserve.LitServer(api, accelerator="cpu", fast_queue=True).run(
        host="127.0.0.1",
        port=int(os.environ["PORT"]),
        log_level="error",
        generate_client_file=False,
    )
