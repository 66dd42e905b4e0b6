"""Checks a server that runs random weights against transformers with the same weights.

The tolerance is twice the error of transformers' own bfloat16 against its float32. So that the
check is known to be able to fail, transformers with a wrong RoPE base must exceed it.
"""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from random import Random
from urllib.request import Request, urlopen

import torch
import transformers

from radixmesh.bench.workloads import draw_ids
from radixmesh.services.worker.weights import RandomWeights


@dataclass
class Probe:
    ids: list[int]
    """The prompt, and all output but the last token."""
    tokens: torch.Tensor
    """[output positions, the sample and the likeliest five]"""
    logprobs: torch.Tensor


def probe(url: str) -> list[Probe]:
    """One request alone, then a burst with long prompts and a shared prefix that thins out."""

    def generate(prompt: list[int], count: int) -> Probe:
        body = {
            "input_ids": prompt,
            "sampling_params": {"max_new_tokens": count, "temperature": 0.6, "ignore_eos": True},
            "return_logprob": True,
            "top_logprobs_num": 5,
        }
        headers = {"Content-Type": "application/json"}
        with urlopen(Request(f"{url}/generate", json.dumps(body).encode(), headers)) as response:
            meta = json.load(response)["meta_info"]
        rows = zip(meta["output_token_logprobs"], meta["output_top_logprobs"], strict=True)
        table = torch.tensor([[entry[:2] for entry in (own, *top)] for own, top in rows])
        tokens = table[..., 1].long()
        return Probe(prompt + tokens[:-1, 0].tolist(), tokens, table[..., 0])

    random = Random("logprobs")
    prefix = draw_ids(random, 1100)
    prompts = [prefix + draw_ids(random, random.randint(1, 90)) for _ in range(150)]
    prompts[-1] = draw_ids(random, 3000)
    alone = generate(draw_ids(random, 100), 32)
    with ThreadPoolExecutor(len(prompts)) as threads:
        burst = list(threads.map(generate, prompts, [40 + i // 2 for i in range(len(prompts))]))
    return [alone, burst[0], burst[70], *burst[-2:]]


def _take(weights: RandomWeights, name: str, shape: torch.Size) -> torch.Tensor:
    """transformers holds all experts in one tensor, and the server draws each by its own name."""
    if len(shape) < 3:
        return weights.take(name, *shape)
    prefix, _, last = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    names = [f"{prefix}.{index}.{part}.weight" for index in range(shape[0]) for part in parts]
    matrices = [weights.take(each, shape[1] // len(parts), shape[2]) for each in names]
    return torch.cat(matrices).view(shape)


@torch.inference_mode()
def compare(folder: Path, probes: list[Probe], device: torch.device) -> dict[str, float | bool]:
    """Root-mean-square errors against float32, each for the probe where it is worst."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    weights = RandomWeights(0, device, torch.bfloat16)
    tensors = {name: _take(weights, name, each.shape) for name, each in model.named_parameters()}
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    model.load_state_dict(tensors, assign=True)
    del tensors

    def logprobs(rope_factor: float) -> list[torch.Tensor]:
        changed = copy.deepcopy(config)
        changed.rope_parameters["rope_theta"] *= rope_factor
        model.model.rotary_emb = type(model.model.rotary_emb)(changed).to(device)
        found = []
        for each in probes:
            ids = torch.tensor([each.ids], device=device)
            logits = model(ids, logits_to_keep=len(each.tokens), use_cache=False).logits[0]
            found.append(logits.float().log_softmax(-1).cpu().gather(1, each.tokens))
        return found

    found = {"ours": [each.logprobs for each in probes], "bfloat16": logprobs(1)}
    found["wrong_rope_base"] = logprobs(0.5)
    model.float()
    exact = logprobs(1)
    errors = {
        name: max((a - b).square().mean().sqrt().item() for a, b in zip(each, exact, strict=True))
        for name, each in found.items()
    }
    return errors | {"passed": errors["ours"] <= 2 * errors["bfloat16"] < errors["wrong_rope_base"]}
