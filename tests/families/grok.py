"""Grok-1, which transformers lacks, as Gemma 2 with the experts' formula in place of its MLP."""

import json
import math
import re

import torch
from safetensors.torch import save_file
from torch import nn

from tests.families.tiny import AWKWARD
from tests.support.checkpoints import tiny_model

EXPERTS, CHOSEN, WIDTH = 12, 2, 120
_NORMS = {
    "input_layernorm": "pre_attn_norm",
    "post_attention_layernorm": "post_attn_norm",
    "pre_feedforward_layernorm": "pre_moe_norm",
    "post_feedforward_layernorm": "post_moe_norm",
}


class Expert(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.w1, self.w3 = (nn.Linear(hidden, WIDTH, bias=False) for _ in range(2))
        self.w2 = nn.Linear(WIDTH, hidden, bias=False)

    def forward(self, x):
        return self.w2(nn.functional.gelu(self.w1(x)) * self.w3(x))


class Moe(nn.Module):
    def __init__(self, hidden, cap, dense):
        super().__init__()
        self.cap, self.dense, self.gate = cap, dense, nn.Linear(hidden, EXPERTS, bias=False)
        self.experts = nn.ModuleList(Expert(hidden) for _ in range(EXPERTS))
        self.gate.weight.data.normal_(0, cap / 60)

    def forward(self, x):
        scores = (self.cap * (self.gate(x).float() / self.cap).tanh()).softmax(-1)
        weights = torch.zeros_like(scores).scatter(-1, *reversed(scores.topk(CHOSEN))).to(x.dtype)
        y = sum(expert(x) * weights[..., [index]] for index, expert in enumerate(self.experts))
        return (y + self.dense(x)) / math.sqrt(2) if self.dense else y


def make(**keys):
    """The reference, its tensors under Grok's names, and its config with these optional keys."""
    hidden, size = AWKWARD["hidden_size"], AWKWARD["head_dim"]
    model = tiny_model(
        "gemma2",
        **AWKWARD,
        layer_types=["full_attention"] * 2,
        hidden_activation="gelu",
        query_pre_attn_scalar=size,
        attn_logit_softcapping=keys.get("attn_logit_softcapping", 30.0),
        final_logit_softcapping=keys.get("final_logit_softcapping"),
    )
    model.set_attn_implementation("eager")
    for layer in model.model.layers:
        dense = layer.mlp if keys.get("residual_moe") else None
        layer.mlp = Moe(hidden, keys.get("router_logit_softcapping", 30), dense).requires_grad_(
            False
        )
        if length := keys.get("attn_temperature_len"):
            gains = torch.tensor([[math.log(max(p, length), length)] for p in range(256)])
            layer.self_attn.q_proj.register_forward_hook(
                lambda module, inputs, q, gains=gains: q * gains[: q.shape[1]].to(q.dtype)
            )
    tensors = {}
    for name, tensor in model.state_dict().items():
        grok_name = re.sub(r"\w+_layernorm", lambda found: _NORMS[found[0]], name)
        grok_name = re.sub(r"mlp\.(?=gate\.|experts)", "block_sparse_moe.", grok_name)
        if keys.get("rope_rotate_half_dims") and re.search("[qk]_proj", name):
            tensor = tensor.view(-1, 4, size // 4, hidden)[:, [0, 2, 1, 3]].flatten(0, 2)
        tensors[grok_name.replace(".dense", "")] = tensor + ("norm" in name)
    if keys.get("rope_rotate_half_dims"):
        frequencies = model.model.rotary_emb.inv_freq
        frequencies.copy_(torch.cat([frequencies[::2], torch.zeros(size // 4)]))
    tensors["model.embed_tokens.weight"] *= math.sqrt(hidden) / 3.7
    tensors["lm_head.weight"] /= 0.6
    config = AWKWARD | {
        "architectures": ["Grok1ModelForCausalLM"],
        "model_type": "mixtral",
        "num_hidden_layers": 2,
        "max_position_embeddings": 256,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": CHOSEN,
        "moe_intermediate_size" if keys.get("residual_moe") else "intermediate_size": WIDTH,
        "embedding_multiplier_scale": 3.7,
        "output_multiplier_scale": 0.6,
    }
    return model, tensors, config | keys


def piece(tensors, rank, ranks):
    """A rank's part of each expert."""
    return {
        name: tensor.chunk(ranks, int(".w2." in name))[rank].clone(
            memory_format=torch.contiguous_format
        )
        for name, tensor in tensors.items()
        if ".experts." in name
    }


def case(pieces, **keys):
    def write(folder):
        model, tensors, config = make(**keys)
        (folder / "config.json").write_text(json.dumps(config))
        for rank in range(pieces):
            save_file(piece(tensors, rank, pieces), folder / f"part-1-TP-{rank:03d}.safetensors")
        common = {name: each for name, each in tensors.items() if ".experts." not in name}
        save_file(common, folder / "part-0-TP-common.safetensors")
        return model

    return write
