# ruff: noqa: RUF001 (DeepSeek's markers have wide bars)
"""How each family of models writes tool calls and reasoning.

The parser, the grammars and the prompts that we write ourselves all come from these tables.
"""

import re
from dataclasses import dataclass, replace

NAME = r"[\w.:/-]{1,128}"
"""Of a tool, in ASCII."""


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are written as: opener, first, (head, arguments, tail) joined by between, last."""

    opener: str
    bare: str = ""
    """If set, an answer that begins with this character may leave out the opener."""
    first: str = ""
    head: str
    """NAME stands for the tool, and NUMBER for the count of the conversation's earlier calls."""
    tail: str = ""
    between: str | None
    """None if a turn has only one call."""
    last: str = ""
    result: str = "The result of NAME: TEXT"
    """How we write a tool's result, if the chat template cannot."""
    id: str = "ID"
    """What the chat template must be given as a call's id. HASH is nine characters."""

    lead: str = ""
    """A pattern for what a model may write from an opener to the next brace. If its group `name`
    matches, the arguments follow. Otherwise an object follows, with the name and the arguments."""
    openers: tuple[str, ...] = ()
    """Further markers that begin a call."""
    fillers: tuple[str, ...] = ()
    """What may follow a call's JSON, and is no text."""
    inner: tuple[str, ...] = ()
    """The markers in `lead`."""
    pythonic: bool = False
    ends_reasoning: bool = False
    """The opener's token does, as the model may call before it has closed the block."""

    sign: str
    """A pattern that tells this format in a chat template's rendering of a call to `probe`."""

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, *self.openers, *self.fillers, *self.inner


def fill(form: str, **values: object) -> str:
    """Put values in the place of their names. What is put in stays as it is."""
    return re.sub(rf"\b({'|'.join(values)})\b", lambda name: str(values[name[0]]), form)


_MISTRAL = CallFormat(
    opener="[TOOL_CALLS]",
    first="[",
    head='{"name": "NAME", "arguments": ',
    tail="}",
    between=", ",
    last="]",
    result='[TOOL_RESULTS]{"content": TEXT, "call_id": "ID"}[/TOOL_RESULTS]',
    id="HASH",
    lead=rf"\[|(?P<name>{NAME})(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?",
    fillers=(",", "]"),
    inner=("[CALL_ID]", "[ARGS]"),
    sign=r"\[TOOL_CALLS\]\[",
)
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_DEEPSEEK = CallFormat(
    opener="<｜tool▁calls▁begin｜>",
    head=f"{_BEGIN}function{_SEP}NAME\n```json\n",
    tail=f"\n```{_END}",
    between="\n",
    last="<｜tool▁calls▁end｜>",
    result="<｜tool▁output▁begin｜>TEXT<｜tool▁output▁end｜>",
    lead=rf"(?:{_BEGIN})?(?:function{_SEP})?(?P<name>{NAME})(?:{_SEP})?\s*(?:```(?:json)?)?",
    openers=(_BEGIN,),
    fillers=("```", _END, "<｜tool▁calls▁end｜>"),
    inner=(_SEP,),
    sign=f"{_BEGIN}function{_SEP}",
)
HARMONY_END, HARMONY_START = "<|end|>", "<|start|>"
HARMONY_CHANNEL, HARMONY_MESSAGE = "<|channel|>", "<|message|>"
HARMONY_STOPS = "<|call|>", "<|return|>"

CALL_FORMATS = {
    "qwen25": CallFormat(
        opener="<tool_call>",
        head='\n{"name": "NAME", "arguments": ',
        tail="}\n</tool_call>",
        between="\n<tool_call>",
        result="<tool_response>\nTEXT\n</tool_response>",
        fillers=("}", "</tool_call>"),
        sign=r'<tool_call>\s*\{\s*"name":\s*"probe"',
    ),
    "llama3": CallFormat(
        opener="<|python_tag|>",
        bare="{",
        head='{"name": "NAME", "parameters": ',
        tail="}",
        between="; ",
        fillers=("}", ";"),
        sign=r'\{"name": "probe", "parameters":',
    ),
    "mistral": _MISTRAL,
    "mistral/spaced": replace(_MISTRAL, first=" [", sign=r"\[TOOL_CALLS\] \["),
    "mistral/args": replace(
        _MISTRAL,
        first="",
        head="NAME[ARGS]",
        tail="",
        between=_MISTRAL.opener,
        last="",
        sign=r"\[TOOL_CALLS\]probe",
    ),
    "deepseekv3": _DEEPSEEK,
    "deepseekv3/3.1": replace(
        _DEEPSEEK, head=f"{_BEGIN}NAME{_SEP}", tail=_END, between="", sign=f"{_BEGIN}probe{_SEP}"
    ),
    "pythonic": CallFormat(
        opener="<|python_start|>",
        bare="[",
        first="[",
        head="NAME(",
        tail=")",
        between=", ",
        last="]",
        fillers=(",", "]", "<|python_end|>"),
        pythonic=True,
        sign=r"(?<!\|>)\[probe\(|<\|python_start\|>\[probe\(",
    ),
    "kimi_k2": CallFormat(
        opener="<|tool_calls_section_begin|>",
        head="<|tool_call_begin|>functions.NAME:NUMBER<|tool_call_argument_begin|>",
        tail="<|tool_call_end|>",
        between="",
        last="<|tool_calls_section_end|>",
        result="## Return of ID\nTEXT",
        id="functions.NAME:NUMBER",
        lead=rf"(?:<\|tool_call_begin\|>)?\s*(?:functions\.)?(?P<name>{NAME}):\w+\s*"
        r"<\|tool_call_argument_begin\|>",
        openers=("<|tool_call_begin|>",),
        fillers=("<|tool_call_end|>", "<|tool_calls_section_end|>", "</think>"),
        ends_reasoning=True,
        inner=("<|tool_call_argument_begin|>",),
        sign=r"<\|tool_calls_section_begin\|>",
    ),
    "gpt-oss": CallFormat(
        opener=HARMONY_CHANNEL,
        head="commentary to=functions.NAME <|constrain|>json<|message|>",
        between=None,
        inner=(HARMONY_START, HARMONY_END, HARMONY_MESSAGE, "<|constrain|>"),
        sign=r"to=functions\.probe",
    ),
}
"""By the flag's value. After a slash is a later spelling, which the chat template picks."""


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str
    markers: tuple[str, ...]


THINK = ReasoningFormat("<think>", "</think>", ("<think>", "</think>"))
HARMONY = ReasoningFormat(
    f"{HARMONY_CHANNEL}analysis{HARMONY_MESSAGE}", HARMONY_END, CALL_FORMATS["gpt-oss"].markers
)
REASONING_FORMATS = {"deepseek-r1": THINK, "qwen3": THINK, "gpt-oss": HARMONY}
