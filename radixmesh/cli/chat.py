"""`radixmesh chat`: a streaming terminal chat with a running server."""

import asyncio
import io
import json
import re
import sys
from contextlib import aclosing, suppress
from typing import Any

from radixmesh.errors import CommandError
from radixmesh.http_client import Completion, Server

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""A model's text must not steer the terminal."""


def chat(url: str, key: str | None, system: str | None, options: dict[str, Any]) -> None:
    """Answer each line of standard input. `options` are fields of the request."""
    model = asyncio.run(_find_model(url, key))
    interactive = _prepare_terminal()
    if interactive:
        print(f"Chatting with {model}. Ctrl-C stops an answer, /clear forgets, Ctrl-D leaves.")
    opening = [{"role": "system", "content": system}] if system else []
    history = opening
    while (line := _read_line(interactive)) not in (None, "/exit", "/quit"):
        if line == "/clear":
            history = opening
        elif line:
            messages = [*history, {"role": "user", "content": line}]
            body = {"model": model, "messages": messages, "stream": True, **options}
            if answer := _answer(url, key, body, interactive):
                history = [*messages, {"role": "assistant", "content": answer}]


def _prepare_terminal() -> bool:
    """Whether a person is typing."""
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  Importing it gives input() editing and history.
    for stream in sys.stdin, sys.stdout:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    return interactive


def _read_line(interactive: bool) -> str | None:
    try:
        return input("> " if interactive else "").removeprefix("\ufeff").strip()
    except EOFError:
        if interactive:
            print()
        return None


def _answer(url: str, key: str | None, body: dict[str, Any], interactive: bool) -> str:
    """Print the answer and return it. A person can go on after an error; a script cannot."""
    pieces: list[str] = []
    try:
        try:
            asyncio.run(_stream(url, key, body, pieces))
        finally:
            print(flush=True)
    except (CommandError, KeyboardInterrupt) as error:
        if not interactive:
            raise
        if isinstance(error, CommandError):
            print(f"error: {error}", file=sys.stderr)
            return ""
    return "".join(pieces)


async def _find_model(url: str, key: str | None) -> str:
    async with aclosing(Server(url, key)) as server:
        try:
            return await asyncio.wait_for(server.first_model(), 30)
        except TimeoutError:
            raise CommandError(f"{url} does not answer") from None


async def _stream(url: str, key: str | None, body: dict[str, Any], pieces: list[str]) -> None:
    completion = Completion()
    async with (
        aclosing(Server(url, key)) as server,
        server.call("/v1/chat/completions", json.dumps(body).encode()) as content,
    ):
        async for data in content.iter_any():
            before, text = completion.reasoning_length, "".join(completion.feed(data))
            pieces.append(text[completion.reasoning_length - before :])
            print(_CONTROL_CHARACTERS.sub("", text), end="", flush=True)
    completion.close()
