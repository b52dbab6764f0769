"""Formats a chat with the model's own template, and finds the assistant's turns in the text."""

from __future__ import annotations

from os.path import commonprefix
from typing import Any

from dlctl.hf.columns import Chat, Message, is_trained

Span = tuple[int, int]
_PLACEHOLDER = "\ue000"  # No real text begins or ends with this private-use character.


def render_chat(tokenizer: Any, chat: Chat) -> tuple[str, list[Span]]:
    """Return the chat as the model sees it, and the ranges of characters that are trained.

    A range runs from the end of the prompt that generation would start from, through the token
    that ends the turn. Few templates mark it, so it is found by rendering parts of the chat.
    """
    messages = chat.messages

    def render(turns: list[Message], *, as_prompt: bool = False) -> str:
        return tokenizer.apply_chat_template(
            turns, tools=chat.tools, tokenize=False, add_generation_prompt=as_prompt
        )

    text, spans = render(messages), []
    for index in range(chat.first_trained, len(messages)):
        if not is_trained(messages[index]):
            continue
        prompt = render(messages[:index], as_prompt=True) if index else None
        answered = render(messages[: index + 1]) if messages[index + 1 :] else text
        if prompt is not None and answered.startswith(prompt) and text.startswith(answered):
            spans.append((len(prompt), len(answered)))
            continue
        # Some templates write a turn differently once it is no longer the last. There, the turn's
        # content is where the text changes if the content does.
        changed = [*messages[:index], messages[index] | {"content": _PLACEHOLDER}]
        before, found, after = render(changed + messages[index + 1 :]).partition(_PLACEHOLDER)
        if not found:  # The template leaves this turn out.
            continue
        start = len(prompt) if prompt and text.startswith(prompt) else _shared(before, text)
        end = len(text) - _shared(after[::-1], text[::-1])
        end_of_turn = _shared(text[end:], render(changed).partition(_PLACEHOLDER)[2])
        spans.append((start, end + end_of_turn))
    return text, spans


def _shared(one: str, other: str) -> int:
    """Return how many characters two texts have in common at their start."""
    return len(commonprefix([one, other]))  # noqa: RUF071
