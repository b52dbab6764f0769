"""A whole model that a user saved with `torch.save` under a release must still load."""

from pathlib import Path

import torch
from torch import nn


def test_a_model_pickled_with_a_cache_mode_by_0_1_0_still_recomputes():
    # Its first block has `set_cache_mode(model, "none", "0")`.
    model = torch.load(Path(__file__).with_name("saved-by-0.1.0.pt"), weights_only=False)
    plain = nn.Sequential(*(nn.Sequential(nn.Linear(*n), nn.Tanh()) for n in [(2, 3), (3, 1)]))
    plain.load_state_dict(model.state_dict())
    calls = []
    model[0][0].register_forward_hook(lambda *_: calls.append("forward"))
    for each in (model, plain):
        each(torch.ones(4, 2)).sum().backward()
    assert calls == ["forward", "forward"]
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
