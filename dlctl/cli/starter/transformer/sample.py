"""A hook that writes a sample of the model's text when training ends."""

import torch
from model import CONTEXT

import dlctl


class WriteSample(dlctl.Hook):
    """This hook generates some text from a prompt, to show what the model has learnt."""

    def __init__(self, prompt: str = "The function ", length: int = 200) -> None:
        self.prompt = prompt
        self.length = length

    @torch.no_grad()
    def on_end(self, context: dlctl.HookContext) -> None:
        # Every worker generates, because a sharded model must be called by all of them.
        model = context.model.eval()
        text = torch.tensor([list(self.prompt.encode())], device=next(model.parameters()).device)
        for _ in range(self.length):
            scores = model(text[:, -CONTEXT:])[:, :, -1]
            text = torch.cat([text, torch.multinomial((scores / 0.5).softmax(1), 1)], dim=1)
        if context.rank == 0:
            sample = bytes(text[0].tolist()).decode(errors="replace")
            (context.output_dir / "sample.txt").write_text(sample, encoding="utf-8")
            print(sample)
