"""The fields that every HTTP format spells alike."""

from typing import Any

import msgspec

from radixmesh.services.gateway import limits
from radixmesh.services.gateway.draft import Draft, Prompt
from radixmesh.services.gateway.http import guides
from radixmesh.services.gateway.http.schema import as_list

NAMES = guides.NAMES | {
    "request_id": "rid",
    "adapter": "lora_path",
    "stop_patterns": "stop_regex",
    "hidden_states": "return_hidden_states",
}


class SamplingFields(msgspec.Struct, kw_only=True):
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    stop: str | list[str] | None = None
    stop_regex: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    no_stop_trim: bool | None = None
    skip_special_tokens: bool | None = None
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    choices: list[str] | None = None
    structural_tag: str | dict[str, Any] | None = None
    custom_logit_processor: str | list[str] | None = None
    custom_params: dict[str, Any] | None = None

    def draft(self, prompt: Prompt, names: dict[str, str], stream: bool | None) -> Draft:
        draft = Draft(
            names=names,
            prompt=prompt,
            chunks_per_second=limits.EVENT_STREAM_CHUNKS if stream else limits.SHARED_CHUNKS,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            stop=as_list(self.stop),
            stop_patterns=as_list(self.stop_regex),
            stop_token_ids=self.stop_token_ids or (),
            ignore_eos=bool(self.ignore_eos),
            include_stop=bool(self.no_stop_trim),
            keep_special_tokens=self.skip_special_tokens is False,
        )
        for name, kind in guides.KINDS:
            if (value := getattr(self, name)) is not None:
                guides.constrain(draft, kind, value, name)
        if self.custom_logit_processor or self.custom_params:
            guides.set_processors(draft, self.custom_logit_processor, self.custom_params or {})
        return draft


def salt_of(cache_salt: str | None, extra_key: str | None) -> str:
    """Both part the cache, and no pair of them equals another."""
    if not extra_key:
        return cache_salt or ""
    return f"\0{len(extra_key)}:{extra_key}{cache_salt or ''}"
