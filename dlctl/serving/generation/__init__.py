"""Serves a causal language model with OpenAI's API. An engine, such as vLLM, generates."""
