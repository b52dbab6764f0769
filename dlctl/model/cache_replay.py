"""Models that were pickled after `set_cache_mode` in 0.1.0 look for this class here."""

from dlctl.model.activations.recompute import Recomputer

__all__ = ["Recomputer"]
