"""Compiles each new grammar once, in a process that the kernel ends if it takes too long.

Run as a module, this is that process. Each line of its input and output is JSON: first where the
vocabulary is and the time limit, then a grammar, which is answered with its fault or an empty text.
"""

import asyncio
import hashlib
import json
import resource
import signal
import sys
from collections import OrderedDict
from contextlib import suppress
from functools import partial

from radixmesh.matchers import compile_grammar, complaint, load_vocabulary
from radixmesh.services.tokenizer.templates import GrammarError
from radixmesh.settings import Settings

CPU_SECONDS = 2.0
MEMORY_BYTES = 4 << 30
WAIT_SECONDS = 10.0
"""For a turn, behind other new grammars."""
MAX_BYTES = 2 << 20
"""Of a grammar as it is sent to the worker."""

_SETTINGS = "model_path", "revision", "tokenizer_path", "load_format"
_PROCESSES = 2
_REMEMBERED = 16_384


class Checker:
    def __init__(self, settings: Settings) -> None:
        """No process starts until it is needed."""
        where = {name: getattr(settings, name) for name in _SETTINGS}
        self._greeting = json.dumps([where, CPU_SECONDS]) + "\n"
        self._verdicts: OrderedDict[bytes, asyncio.Task[str]] = OrderedDict()
        self._idle: list[asyncio.subprocess.Process] = []
        self._turns = asyncio.Semaphore(_PROCESSES)

    async def check(self, grammar: str) -> None:
        """Raises GrammarError, or TimeoutError if too many others wait."""
        if len(grammar) > MAX_BYTES:
            raise GrammarError(f"the grammar has over {MAX_BYTES} bytes")
        key = hashlib.sha256(grammar.encode()).digest()
        if key not in self._verdicts:
            self._verdicts[key] = asyncio.create_task(self._judge(grammar))
            self._verdicts[key].add_done_callback(partial(self._forget_failure, key))
            if len(self._verdicts) > _REMEMBERED:
                self._verdicts.popitem(last=False)
        self._verdicts.move_to_end(key)
        if fault := await asyncio.shield(self._verdicts[key]):
            raise GrammarError(fault)

    def _forget_failure(self, key: bytes, verdict: asyncio.Task[str]) -> None:
        """It says nothing of the grammar. Those who asked may have left by now."""
        if verdict.cancelled() or verdict.exception():
            self._verdicts.pop(key, None)

    async def _judge(self, grammar: str) -> str:
        async with asyncio.timeout(WAIT_SECONDS) as patience, self._turns:
            patience.reschedule(None)
            self._idle = [each for each in self._idle if each.returncode is None]
            question = json.dumps(grammar) + "\n"
            if self._idle:
                process = self._idle.pop()
            else:
                pipe, command = asyncio.subprocess.PIPE, [sys.executable, "-m", __name__]
                process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
                question = self._greeting + question
            assert process.stdin
            assert process.stdout
            process.stdin.write(question.encode())
            if (line := await process.stdout.readline()).endswith(b"\n"):
                self._idle.append(process)
                return str(json.loads(line))
            code = await process.wait()
        if code == -signal.SIGPROF:
            return f"the grammar is too costly: compiling it takes over {CPU_SECONDS:g} s"
        if code in (-signal.SIGABRT, -signal.SIGSEGV):
            return "the grammar is too costly: it is too large, or nests too deeply"
        raise ChildProcessError(f"the process that checks grammars ended with status {code}")


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends with its input
    where, seconds = json.loads(sys.stdin.buffer.readline())
    vocabulary, fault = None, ""
    try:
        vocabulary = load_vocabulary(Settings(**where))
    except (ValueError, KeyError, TypeError) as error:
        fault = f"this model's output cannot be constrained: {error!s:.300}"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    for line in sys.stdin.buffer:
        if vocabulary:
            signal.setitimer(signal.ITIMER_PROF, seconds)
            matcher = compile_grammar(vocabulary, json.loads(line))
            # Some faults show only in the first token that is not forced.
            matcher.consume_tokens(matcher.compute_ff_tokens())
            matcher.compute_bitmask()
            fault = f"the grammar cannot be used: {complaint(matcher)}" * matcher.is_error()
            signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(fault), flush=True)


if __name__ == "__main__":
    main()
