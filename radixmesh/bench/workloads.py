"""The standard workloads. Their seeds and order of draws are fixed, so figures compare."""

from dataclasses import dataclass, field, replace
from random import Random
from typing import Literal

SEEDS = {"W1": 0, "W2": 2, "W3": 3, "W4": 4}


@dataclass(frozen=True)
class Request:
    """It ignores end tokens, so exactly `output_tokens` must come back."""

    prompt: list[int]
    output_tokens: int
    temperature: float = 0.0
    adapter: str = ""


@dataclass(frozen=True)
class Workload:
    unit: Literal["output tokens/s", "prompt tokens/s", "ms/token"]
    requests: list[Request]
    """Sent at once, and timed to the last token."""
    primers: list[Request] = field(default_factory=list)
    """Sent before the clock starts, to fill the prefix cache."""

    @property
    def prompt_tokens(self) -> int:
        return sum(len(request.prompt) for request in self.requests)

    @property
    def output_tokens(self) -> int:
        return sum(request.output_tokens for request in self.requests)

    def figure(self, seconds: float) -> float:
        return {
            "output tokens/s": self.output_tokens / seconds,
            "prompt tokens/s": self.prompt_tokens / seconds,
            "ms/token": 1000 * seconds / self.output_tokens,
        }[self.unit]

    def warm_up(self) -> list[Request]:
        """As many requests, on other ids. Only a few keep their length, so it is soon over."""
        random = Random("warm-up")
        return [
            replace(
                request,
                prompt=draw_ids(random, len(request.prompt) if index < 4 else 32),
                output_tokens=min(request.output_tokens, 16),
            )
            for index, request in enumerate(self.requests)
        ]


def draw_ids(random: Random, count: int) -> list[int]:
    return [random.randint(0, 10000) for _ in range(count)]


def standard(name: str, prefixes: int = 1) -> Workload:
    """One of SEEDS. W4's requests take turns among `prefixes` different prefixes."""
    random = Random(SEEDS[name])
    if name == "W1":
        prompts = [draw_ids(random, random.randint(100, 1024)) for _ in range(256)]
        requests = [Request(prompt, random.randint(100, 1024), 0.6) for prompt in prompts]
        return Workload("output tokens/s", requests)
    if name == "W2":
        return Workload("ms/token", [Request(draw_ids(random, 128), 512)])
    if name == "W3":
        return Workload("prompt tokens/s", [Request(draw_ids(random, 4096), 1) for _ in range(32)])
    shared = [draw_ids(random, 2048) for _ in range(prefixes)]
    primers = [Request(prefix + draw_ids(random, 64), 1) for prefix in shared]
    requests = [Request(shared[i % prefixes] + draw_ids(random, 64), 128) for i in range(256)]
    return Workload("output tokens/s", requests, primers)
