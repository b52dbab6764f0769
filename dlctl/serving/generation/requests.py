"""Checks a request to OpenAI's API, and translates an engine's replies and errors."""

from __future__ import annotations

import re
from typing import Any

import orjson

from dlctl.errors import SpecError, UnavailableError
from dlctl.protocol.serving import EngineInfo
from dlctl.serving.http.errors import HTTPError, short_repr
from dlctl.serving.http.messages import JSON_HEADERS, Response

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# With these, a client could have an engine load code or run a template of the client's own.
_REFUSED_FIELDS = ("generation_config", "chat_template")
# A quote inside a JSON string has a backslash before it, so generated text cannot match this.
_MODEL_FIELD = re.compile(rb'"model": ?"(?:[^"\\]|\\.)*"')
_MAX_STOPS, _MAX_STOP_LENGTH = 16, 200
_RANGES = {"temperature": (0, 2), "top_p": (0, 1)}


def checked_request(path: str, body: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the request as an engine gets it, or raise HTTPError."""
    body = {key: value for key, value in body.items() if value is not None}
    if (model := body.pop("model", name)) != name:
        raise HTTPError(f"there is no model {short_repr(model)}; this is {name}", 404)
    template_arguments = body.get("chat_template_kwargs", {})
    if not isinstance(template_arguments, dict):
        raise HTTPError("chat_template_kwargs must be an object")
    for field in _REFUSED_FIELDS:
        if field in body or field in template_arguments:
            raise HTTPError(f"{field} cannot be set by a request")
    if "max_completion_tokens" in body:  # Not every engine knows OpenAI's newer name.
        body["max_tokens"] = body.pop("max_completion_tokens")
    if type(count := body.get("max_tokens", 1)) is not int or count < 1:
        raise HTTPError(f"max_tokens is {short_repr(count)}; expected a count from 1")
    for field, (least, most) in _RANGES.items():
        if type(value := body.get(field, most)) not in (int, float) or not least <= value <= most:
            raise HTTPError(f"{field} is {short_repr(value)}; expected {least} to {most}")
    if "stop" in body:
        body["stop"] = _stop_strings(body["stop"])
    if type(choices := body.get("n", 1)) is not int or choices != 1:
        raise HTTPError(f"n is {short_repr(choices)}; send one request for each answer")
    if path == CHAT:
        _check_messages(body.get("messages"))
    elif not body.get("prompt") or not isinstance(body["prompt"], str):
        raise HTTPError("prompt must be one string, with the text to continue")
    return body


def for_engine(body: dict[str, Any], engine: EngineInfo) -> bytes:
    """Return a checked request as JSON, with the model's own values for what it leaves out."""
    body = engine["defaults"] | body
    return orjson.dumps(
        body | {"temperature": max(body["temperature"], engine["least_temperature"])}
    )


def _stop_strings(value: Any) -> list[str] | None:
    stops = value if isinstance(value, list) else [value]
    is_short = (isinstance(each, str) and len(each) <= _MAX_STOP_LENGTH for each in stops)
    if len(stops) > _MAX_STOPS or not all(is_short):
        expected = f"up to {_MAX_STOPS} strings of up to {_MAX_STOP_LENGTH} characters"
        raise HTTPError(f"stop is {short_repr(value)}; expected {expected}")
    return list(filter(None, stops)) or None


def _check_messages(messages: Any) -> None:
    if not isinstance(messages, list) or not messages:
        raise HTTPError('messages must be a list, like [{"role": "user", "content": "Hello"}]')
    for number, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise HTTPError(f"messages[{number}] has no role")
        content = message.get("content") or ""
        # An engine would fetch the address of an image.
        if not (
            isinstance(content, str) or (type(content) is list and all(map(_is_text, content)))
        ):
            raise HTTPError(f"messages[{number}] has content that is not text")


def _is_text(part: Any) -> bool:
    is_object = isinstance(part, dict) and part.keys() == {"type", "text"}
    return is_object and part["type"] == "text" and isinstance(part["text"], str)


def renamed(reply: bytes, name: str) -> bytes:
    """Put the run's name in place of the engine's own name for the model."""
    field = b'"model":' + orjson.dumps(name)
    return _MODEL_FIELD.sub(lambda _: field, reply)


def engine_error(status: int, reply: bytes) -> HTTPError:
    """Return the error that an engine has sent. Each engine has a form of its own."""
    try:
        found = orjson.loads(reply)
    except orjson.JSONDecodeError:
        found = reply.decode(errors="replace")
    while isinstance(found, dict) and (keys := {"error", "detail", "message"} & found.keys()):
        found = found[min(keys)]
    return HTTPError(f"the engine says: {str(found)[:1000]}", 400 if status == 422 else status)


def error_body(error: Exception) -> tuple[int, bytes]:
    """Return an error's status, and its JSON in the form that OpenAI's clients read."""
    status = 503 if isinstance(error, UnavailableError) else 400
    if not isinstance(error, SpecError | UnavailableError):
        status = error.status if isinstance(error, HTTPError) else 500
    kind = "invalid_request_error" if status < 500 else "server_error"
    message = str(error).replace("\n  ", "; ")
    return status, orjson.dumps({"error": {"message": message, "type": kind, "code": status}})


def error_response(error: Exception) -> Response:
    status, body = error_body(error)
    headers = {"Retry-After": "1"} if status == 503 else {}
    return Response(body, JSON_HEADERS | headers | getattr(error, "headers", {}), status)
