"""Rules, readouts and pooling on the kernels, beside plain sequences and against transformers."""

import random

import pytest
import torch

from radixmesh.errors import StartupError
from radixmesh.services.worker.backends import fused
from tests.support.checkpoints import tiny_encoder, tiny_model
from tests.support.gpu import ON_GPU
from tests.support.pace import slow
from tests.support.replica import Replica, check, floats, order

VOCABULARY, HIDDEN = 304, 128
PROMPT = random.Random(0).choices(range(VOCABULARY), k=40)
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.4}


@pytest.fixture
def model(tmp_path):
    model = tiny_model(vocab_size=VOCABULARY, hidden_size=HIDDEN, intermediate_size=128)
    model.save_pretrained(tmp_path)
    return model


def start(folder, dtype, **flags):
    sizes = {"max_total_tokens": 1024, "page_size": 16, "max_running_requests": 8}
    graphs = None if flags.get("attention_backend") == "torch" else 32
    sizes |= {"chunked_prefill_size": 48, "cuda_graph_max_bs": graphs}
    name = str(dtype).removeprefix("torch.")
    return Replica(folder, **{"attention_backend": "triton", "dtype": name} | sizes | flags)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_rules_and_a_restart(tmp_path, model, backend):
    liked = {"logit_bias": {7: 9, 8: 9, 303: 9}}
    replica = start(tmp_path, torch.float32, attention_backend=backend)
    answers = replica.run(
        order(PROMPT[:1], 5, temperature=2, min_p=0.3, top_p=0.3, top_logprobs=2),
        order(PROMPT[:9], 5, repetition_penalty=3, top_logprobs=0, chosen_ids=[1, 303]),
        order(PROMPT[:1], 7, temperature=1, top_k=5),
        order(PROMPT[:2], 5, frequency_penalty=2, presence_penalty=1, **liked),
        order(PROMPT[:1], 5, min_tokens=2, stop_token_ids=[7, 8, 303], **liked),
    )
    again = replica.run(*(answer.continued(2) for answer in answers[:2] + answers[3:]))
    for answer in answers + again:
        check(model, answer)


@pytest.mark.parametrize(("backend", "exact"), [("triton", 1), slow("triton", 0), ("torch", 0)])
def test_readouts_and_embeddings(tmp_path, model, half, backend, exact):
    dtype = torch.float32 if exact else half
    embeddings = (0.15 * torch.randn(20, HIDDEN)).numpy().tobytes()
    wants = {"top_logprobs": 2, "chosen_ids": [5]}
    # The single rows come last, where the kernels want them first.
    for answer in start(tmp_path, dtype, attention_backend=backend).run(
        order(PROMPT[:38], prompt_logprobs_start=1, **wants),
        order([0] * 20, 3, prompt_embeddings=embeddings, hidden_states_start=8, **wants),
        order(PROMPT, 2, prompt_logprobs_start=20, hidden_states_start=39, repetition_penalty=2),
        order(PROMPT[:1], 3, hidden_states_start=0, min_p=0.1, temperature=1),
        order([0], 1, prompt_embeddings=embeddings[: 4 * HIDDEN], **wants),
    ):
        check(model, answer, TOLERANCES[dtype], draws=exact)


def test_a_step_with_no_feature_takes_no_detour(tmp_path, model, monkeypatch):
    replica = start(tmp_path, torch.float32)
    replica.run(order([1], 1, repetition_penalty=2, hidden_states_start=0, top_logprobs=1))
    for module in ("generation", "rules", "readouts", "logprobs", "tap"):
        monkeypatch.delattr(f"radixmesh.services.worker.{module}.upload")
    if ON_GPU:
        monkeypatch.delattr(fused.FusedBackend, "_trunk")
        monkeypatch.delattr(fused.FusedBackend, "_head")
    check(model, *replica.run(order([1, 2], 2, repetition_penalty=1)))


def test_a_decoder_embeds(tmp_path, model, half):
    lengths = 40, 1, 35
    replica = start(tmp_path, half, is_embedding=True)
    answers = replica.run(*(order(PROMPT[:length]) for length in lengths))
    states = model.base_model(torch.tensor([PROMPT])).last_hidden_state[0]
    for length, answer in zip(lengths, answers, strict=True):
        assert floats(answer.pooled) @ states[length - 1] / states[length - 1].norm() > 0.99


@pytest.mark.parametrize("labels", [0, 3])
def test_an_encoder_pools_in_the_devices_own_dtype(tmp_path, labels):
    model = tiny_encoder(labels=labels)
    model.save_pretrained(tmp_path)
    lengths = 40, 1, 35, 3, 2
    answers = Replica(tmp_path).run(*(order(PROMPT[:length]) for length in lengths))
    for length, answer in zip(lengths, answers, strict=True):
        output = model(torch.tensor([PROMPT[:length]]))
        expected = output.logits[0] if labels else output.last_hidden_state[0].mean(0)
        torch.testing.assert_close(floats(answer.pooled), expected, atol=0.03, rtol=0)


def test_plain_torch_refuses_a_limit_on_graphs(tmp_path, model):
    with pytest.raises(StartupError, match="has no graphs"):
        start(tmp_path, torch.float32, attention_backend="torch", cuda_graph_max_bs=32)
