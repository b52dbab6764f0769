"""Ends a reply at the request's `stop` strings, which transformers' continuous batching ignores."""

from __future__ import annotations

from typing import Any

import orjson

_DATA = b"data: "


class StopStrings:
    """Cuts one choice's text before the first of these strings, in a whole reply or in a stream."""

    def __init__(self, stops: list[str]) -> None:
        self._stops, self._held = stops, ""
        self.has_stopped = False

    def cut_reply(self, reply: bytes) -> bytes:
        document = orjson.loads(reply)
        for choice in document.get("choices", ()):
            self._cut(choice, is_last=True)
        return orjson.dumps(document)

    def cut_events(self, events: bytes) -> bytes:
        """Return these server-sent events, up to the one in which a stop string ends."""
        kept = []
        for event in events.split(b"\n\n"):
            if event.startswith(_DATA + b"{"):
                document = orjson.loads(event.removeprefix(_DATA))
                for choice in document.get("choices", ()):
                    self._cut(choice, is_last=bool(choice.get("finish_reason")))
                event = _DATA + orjson.dumps(document)
            kept.append(event)
            if self.has_stopped:
                break
        return b"\n\n".join(kept)

    def _cut(self, choice: dict[str, Any], is_last: bool) -> None:
        holder, key = choice, "text"
        if "text" not in choice:
            holder, key = choice.get("message") or choice.setdefault("delta", {}), "content"
        text, self._held = self._held + (holder.get(key) or ""), ""
        if starts := [text.index(stop) for stop in self._stops if stop in text]:
            holder[key], choice["finish_reason"] = text[: min(starts)], "stop"
            self.has_stopped = True
        elif text:  # An end that may begin a stop string waits for the next piece.
            sizes = (n for stop in self._stops for n in range(len(stop)) if text.endswith(stop[:n]))
            end = len(text) - (0 if is_last else max(sizes))
            holder[key], self._held = text[:end], text[end:]
