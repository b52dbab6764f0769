"""Models that were pickled after `set_cache_mode` in 0.1.0 look for these classes here."""

from dlctl.model.activations.policy import _CachedForward, _Rule

__all__ = ["_CachedForward", "_Rule"]
