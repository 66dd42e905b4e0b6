"""A batch of several adapters and the base model."""

import re

import torch

from tests.families.tiny import VOCABULARY
from tests.support.driving import logprob_error, shared_prefix_jobs
from tests.support.lora import prepare, run_adapted, write_adapter

LORA = {"enable_lora": True, "max_lora_rank": 40, "max_device_loras": 4}
EXPERTS = LORA | {"enable_lora_experts": True}
SLOTS = [2, 0, 1, 3, 1, 4, 2]


def linear_modules(model):
    """All that adapters may change."""
    return [
        name
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear
        and not name.endswith(("lm_head", "kv_b_proj", "router", ".gate", "latent_proj"))
        and not (
            name.endswith("out_proj") and model.config.model_type != "qwen3_next"
        )  # PEFT refuses.
    ]


def write_three(model, folder):
    """By slot, PEFT's models. They differ in ranks, scales and modules, and slot 4 is 1 again."""
    modules = linear_modules(model)
    first, last = modules[0], modules[-1].rpartition(".")[2]
    tables = ["lm_head", "embed_tokens", "embeddings"]
    patterns = {"rank_pattern": {first: 37, f"^.*{last}": 3}, "alpha_pattern": {last: 11}}
    configs = [
        {"target_modules": modules},
        {"target_modules": modules, "r": 17, "use_rslora": True, "lora_alpha": 5} | patterns,
        {"target_modules": modules[1::3] + tables, "r": 20},
    ]
    return _write(model, folder, configs)


def write_for_experts(model, folder):
    """The same, with routers and experts, only each layer's second tensor of experts, and none."""
    names = [name for name, _ in model.named_parameters()]
    routers = [name for name in names if name.endswith((".gate.weight", "router.weight"))]
    experts = [name for name in names if re.search(r"\.experts\.\w+proj$", name)]
    modules = linear_modules(model)
    latent = [name.removesuffix(".weight") for name in names if "latent_proj.weight" in name]
    patterns = {"rank_pattern": {"down_proj": 18}, "alpha_pattern": {"gate_up_proj": 5}}
    configs = [
        {"target_modules": modules[:1], "target_parameters": experts[1::2], "r": 3},
        {"target_modules": modules + latent, "target_parameters": routers + experts} | patterns,
        {"target_modules": modules},
    ]
    return _write(model, folder, configs)


def _write(model, folder, configs):
    adapted = [
        write_adapter(model, folder / str(slot), slot, **config)
        for slot, config in enumerate(configs, 1)
    ]
    return [model, *adapted, adapted[0]]


def mixed_trial(folder, engine, lengths=(9, 5, 30, 3, 1, 2, 4), steps=3):
    for id in 1, 2, 3:
        error = prepare(engine, id, folder / str(id)).error
        assert not error, error
    jobs = shared_prefix_jobs(VOCABULARY, [(0, length) for length in lengths], steps)
    return run_adapted(engine, jobs, SLOTS, [(1, 1), (2, 2), (3, 3), (4, 1)])


def check(models, jobs):
    for slot, job in zip(SLOTS, jobs, strict=False):
        error = logprob_error(models[slot], [job])
        assert error < 5e-4, (slot, len(job.prompt), error)
        assert not slot or logprob_error(models[0], [job]) > 0.01
