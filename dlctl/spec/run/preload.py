"""Importing this module builds the validators of a run file's settings.

pydantic builds them at their first use, which takes 60 ms. A process that forks tasks imports this
module, so that its children need not.
"""

from dlctl.spec.run.config import RunConfig

RunConfig.model_validate({"model": "model.py:build"})
