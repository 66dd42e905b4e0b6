"""Text and conversations to token ids, exactly as transformers would have them."""

import inspect
import json
import os
import sys
from pathlib import Path
from typing import Any

from radixmesh.errors import StartupError
from radixmesh.mesh.v1.tokenizer_pb2 import Conversation, EncodeRequest
from radixmesh.settings import Settings
from radixmesh.vocabulary import find_tokenizer

_GENERATED_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


class PromptError(Exception):
    """The prompt is at fault. The message is for its sender."""


class Encoder:
    def __init__(self, settings: Settings) -> None:
        self._tokenizer = _load(settings)
        # A variable with such a name would reach the renderer, not the template.
        options = inspect.signature(self._tokenizer.apply_chat_template).parameters
        self._reserved = {*options, "self", "messages", "conversations"}

    def encode(self, request: EncodeRequest) -> list[int]:
        is_chat = request.HasField("conversation")
        text = self._render(request.conversation) if is_chat else request.text
        # A template writes its own special tokens: adding them again would double BOS.
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=not is_chat, verbose=False)
        return ids

    def _render(self, conversation: Conversation) -> str:
        if not self._tokenizer.chat_template:
            raise PromptError("this model has no chat template: send text or token ids instead")
        variables = json.loads(conversation.template_args_json or b"{}")
        if reserved := sorted(self._reserved & variables.keys()):
            raise PromptError(f"the template variable {reserved[0]!r} cannot be set")
        try:
            text: str = self._tokenizer.apply_chat_template(
                json.loads(conversation.messages_json),
                tokenize=False,
                add_generation_prompt=not conversation.continue_final_message,
                continue_final_message=conversation.continue_final_message,
                **variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise PromptError(f"the chat template refused the messages: {error!s:.500}") from error
        return text


def _load(settings: Settings) -> Any:
    found = find_tokenizer(settings)
    # Tokenizing needs no torch. Hidden from transformers, it costs neither seconds nor memory.
    if "torch" not in sys.modules and "transformers" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if not isinstance(found, Path):
        return PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
            tokenizer_object=found, chat_template=_GENERATED_TEMPLATE
        )
    try:
        return AutoTokenizer.from_pretrained(found, trust_remote_code=False)
    except Exception as error:  # each kind of broken file raises its own
        raise StartupError(f"cannot load the tokenizer in {found}: {error}") from error
