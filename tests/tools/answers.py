# ruff: noqa: RUF001 (DeepSeek's markers have wide bars)
"""Answers as models write them, and the detokenizer's filter as a function of their tokens."""

import json
from functools import cache
from itertools import cycle
from typing import NamedTuple

from tokenizers import AddedToken

from radixmesh.arrays import pack
from radixmesh.markup.formats import CALL_FORMATS, THINK
from radixmesh.mesh.v1 import scheduler_pb2 as pb
from radixmesh.mesh.v1.common_pb2 import Markup
from radixmesh.mesh.v1.detokenizer_pb2 import TextOrders
from radixmesh.services.detokenizer.filter import Filter
from radixmesh.services.detokenizer.pieces import pieces_of
from radixmesh.vocabulary import generated_tokenizer

TIDE = {"place": 'the "Côte" </tool_call> \\ }] 🌊', "days": [1, -2.5, {"deep": None}], "low": True}
CALLS = [("tide", TIDE), ("moon", {})]
_JSON = json.dumps(TIDE, ensure_ascii=False)
_DEEPSEEK = "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{}\n```json\n{}\n```<｜tool▁call▁end｜>"
_KIMI = "<|tool_call_begin|>functions.{}<|tool_call_argument_begin|>{}<|tool_call_end|>"
_ARRAY = f'[{{"name": "tide", "arguments": {_JSON}}}, {{"name": "moon", "arguments": {{}}}}]'
WRITTEN = {
    "qwen25": f'<tool_call>\n{{"name": "tide", "arguments": {_JSON}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "moon", "arguments": {}}\n</tool_call>',
    "llama3": f'<|python_tag|>{{"name": "tide", "parameters": {_JSON}}}; '
    '{"name": "moon", "parameters": {}}',
    "mistral": f"[TOOL_CALLS]{_ARRAY}",
    "mistral/spaced": f"[TOOL_CALLS] {_ARRAY}",
    "mistral/args": f"[TOOL_CALLS]tide[ARGS]{_JSON}[TOOL_CALLS]moon[ARGS]{{}}",
    "deepseekv3": f"<｜tool▁calls▁begin｜>{_DEEPSEEK.format('tide', _JSON)}\n"
    f"{_DEEPSEEK.format('moon', '{}')}<｜tool▁calls▁end｜>",
    "deepseekv3/3.1": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tide<｜tool▁sep｜>{_JSON}"
    "<｜tool▁call▁end｜><｜tool▁call▁begin｜>moon<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "pythonic": f"<|python_start|>[tide(place={TIDE['place']!r}, days={TIDE['days']}, low=True), "
    "moon()]<|python_end|>",
    "kimi_k2": f"<|tool_calls_section_begin|>{_KIMI.format('tide:0', _JSON)}"
    f"{_KIMI.format('moon:1', '{}')}<|tool_calls_section_end|>",
    "gpt-oss": f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{_JSON}"
    "<|end|><|start|>assistant to=functions.moon<|channel|>commentary json<|message|>{}",
}
"""CALLS in each format, after the models' chat templates."""
END = "<|the_end|>"


class Answer(NamedTuple):
    text: str
    reasoning: str
    calls: list
    """Of (name, arguments)."""
    ids: list
    finish: str
    reasoning_tokens: int

    @property
    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def markers_of(form):
    markers = [*CALL_FORMATS[form].markers, *THINK.markers] if form else THINK.markers
    return sorted({marker for marker in markers if len(marker) > 3})


@cache
def vocabulary(form, special):
    """With `special`, the format's markers are special tokens. Otherwise they are spelled."""
    tokenizer = generated_tokenizer(600)
    added = markers_of(form) if special else []
    tokenizer.add_special_tokens([AddedToken(each, normalized=False) for each in [END, *added]])
    return tokenizer, pieces_of(tokenizer), [tokenizer.token_to_id(each) for each in added]


class Model:
    def __init__(self, form, special=True, stops=(), **options):
        self.tokenizer, self._pieces, marker_ids = vocabulary(form, special)
        options = {"tool_names": ["tide", "moon"], "marker_ids": marker_ids} | options
        if form == "gpt-oss":
            options["reasoning_format"] = form
        self.markup = Markup(call_format=form, **options)
        self._options = {"markup": self.markup, "stop_strings": stops}
        self.end_id = self.tokenizer.token_to_id(END)

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def says(self, text):
        return self.answer([*self.encode(text), self.end_id])

    def answer(self, ids, sizes=(1,), break_at=0):
        """`ids` come in groups of `sizes`. After `break_at`, another detokenizer goes on."""
        chunks = self.chunks(ids[:break_at], sizes, ends=False)
        if not (chunks and chunks[-1].HasField("ended")):
            chunks += self.chunks(ids[break_at:], sizes, replayed=ids[:break_at])
        text, reasoning, calls, call_ids = "", "", [], []
        for delta in (delta for chunk in chunks for delta in chunk.deltas):
            text, reasoning, call = text + delta.text, reasoning + delta.reasoning, delta.tool_call
            if call.name:
                calls.append((call.name, ""))
                call_ids.append(call.id)
            if delta.HasField("tool_call"):
                assert call.index == len(calls) - 1
                assert bool(call.id) == bool(call.name)
                calls[-1] = calls[-1][0], calls[-1][1] + call.arguments
        last = chunks[-1]
        finish = "length" if last.ended.reason == pb.END_REASON_LENGTH else "stop"
        finish = "tool_calls" if last.called_tools else finish
        return Answer(text, reasoning, calls, call_ids, finish, last.reasoning_tokens)

    def chunks(self, ids, sizes=(1,), replayed=(), ends=True):
        filter, chunks, at = Filter(self._pieces), [], 0
        sequence = pb.Sequence(id=2, prompt=pack([7]), output=pack(replayed), max_tokens=1 << 30)
        filter.forward(TextOrders(submits=[{"sequence": sequence, "options": self._options}]))
        for size in cycle(sizes):
            if not (group := ids[at : at + size]):
                return chunks
            progress = pb.Progress(sequence_ids=[2] * len(group), token_ids=group)
            if (at := at + size) >= len(ids) and ends:
                stopped = group[-1] == self.end_id
                progress.ended.add(
                    id=2, reason=pb.END_REASON_STOP_TOKEN if stopped else pb.END_REASON_LENGTH
                )
            chunks += filter.translate(pb.Updates(progress=[progress]), 0)[0].chunks
