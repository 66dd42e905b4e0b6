"""Has a library quantize a tiny Llama, and say what its logprobs then are.

These libraries are too heavy for CI, so what they wrote is kept in checkpoints/. To write it again,
install one of them in an environment of its own, and run

    python -m tests.quantization.write_checkpoints NAME...
"""

import json
import shutil
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import tokenizers
import torch
import transformers

FOLDER = Path(__file__).parent / "checkpoints"
VOCABULARY = 32
_KEPT = "config.json", "quantize_config.json", "hf_quant_config.json", "model.safetensors"


def _tokens(seed, count, length):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (count, length), generator=generator)


def _source(folder):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        attention_bias=True,
    )
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(1 if "norm" in name else 0, 0.15)
    model.model.layers[0].mlp.down_proj.weight[::5, :32].abs_()  # Their zero point is 0.
    model.half().save_pretrained(folder)
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "w0", "bos_token": "w1", "eos_token": "w2"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    tokenizer.save_pretrained(folder)
    return tokenizer


def _load(folder, dtype=torch.float16):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def gptqmodel(**options):
    def write(source, tokenizer, out):
        from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

        config = QuantizeConfig(device="cpu", offload_to_disk=False, **options)
        model = GPTQModel.load(source, config)
        rows = [{"input_ids": r, "attention_mask": [1] * 64} for r in _tokens(0, 8, 64).tolist()]
        model.quantize(rows)
        model.save(out)
        return GPTQModel.load(out, backend=BACKEND.TORCH, device="cpu", dtype=torch.float16).model

    return "gptqmodel", write


def autoawq():
    def write(source, tokenizer, out):
        from awq import AutoAWQForCausalLM
        from awq.modules.linear import gemm

        gemm.TRITON_AVAILABLE = False  # Its plain product needs no GPU.
        model = AutoAWQForCausalLM.from_pretrained(source, device_map="cpu")
        config = {"w_bit": 4, "q_group_size": 32, "zero_point": True, "version": "GEMM"}
        rows = _tokens(0, 8, 64).tolist()
        model.quantize(tokenizer, config, calib_data=rows, max_calib_seq_len=64, apply_clip=False)
        model.save_quantized(out)
        return model.model

    return "autoawq", write


def auto_round(layout="auto_round", **options):
    def write(source, tokenizer, out):
        from auto_round import AutoRound

        data = {"dataset": list(_tokens(0, 8, 64)[:, None]), "nsamples": 8, "seqlen": 64}

        def tuner():
            return AutoRound(_load(source), tokenizer, iters=2, device_map="cpu", **data, **options)

        tuner().quantize_and_save(out, format=layout)
        # Tuned again from the same seed, and not packed: some layouts have no product on a CPU.
        return tuner().quantize()[0]

    return "auto-round", write


def modelopt(scheme):
    def write(source, tokenizer, out):
        import modelopt.torch.quantization as quantization
        from modelopt.torch.export import export_hf_checkpoint

        model = _load(source, torch.float32)
        for name, weight in model.named_parameters():
            if name.endswith("proj.weight"):  # Its export and its forward break ties differently.
                weight.data += 1e-4 * torch.randn_like(weight)
        config = getattr(quantization, scheme)
        config = quantization.update_quant_cfg_with_kv_cache_quant(
            config, quantization.FP8_KV_CFG["quant_cfg"]
        )
        quantization.quantize(model, config, lambda model: model(_tokens(0, 8, 64)))
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        twin = _load(source, torch.float32).requires_grad_(False)
        for name, module in model.named_modules():  # Only its weights are rounded.
            if hasattr(module, "weight_quantizer"):
                rounded = module.weight_quantizer(state[f"{name}.weight"])
                twin.get_submodule(name).weight.copy_(rounded)
        export_hf_checkpoint(model, export_dir=out)
        return twin

    return "nvidia-modelopt", write


def compressed_in_order():
    """Many published checkpoints have act-order, which later versions of the library dropped."""

    def write(source, tokenizer, out):
        from compressed_tensors import ModelCompressor, quantization
        from compressed_tensors.quantization.lifecycle.forward import fake_quantize

        model, twin = (_load(source).requires_grad_(False) for _ in range(2))
        weights = {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}
        groups = {"all": {"targets": ["Linear"], "weights": weights}}
        config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
        quantization.apply_quantization_config(model, config)
        for name, module in model.named_modules():
            if hasattr(module, "weight_g_idx"):
                random = torch.Generator().manual_seed(0)
                module.weight_g_idx.copy_(
                    torch.randperm(module.in_features, generator=random) // 32
                )
                module.weight_scale.uniform_(0.03, 0.06)
                module.weight_zero_point.random_(-3, 3)
                dense = fake_quantize(
                    *(module.weight, module.weight_scale, module.weight_zero_point),
                    *(module.quantization_scheme.weights, module.weight_g_idx),
                )
                twin.get_submodule(name).weight.copy_(dense)
        compressor = ModelCompressor.from_pretrained_model(model, None, "pack-quantized")
        compressor.compress_model(model)
        model.save_pretrained(out)
        compressor.update_config(out)
        return twin

    return "compressed-tensors", write


_MIXED = {"+:.*down_proj": {"bits": 8, "group_size": 64}, "+:.*k_proj": {"bits": 8}}
WRITERS = {
    "gptq-ordered": gptqmodel(bits=4, group_size=32, desc_act=True, sym=False),
    "gptq-mixed": gptqmodel(bits=4, group_size=32, dynamic={"-:.*o_proj": {}, **_MIXED}),
    "gptq-v2": gptqmodel(bits=8, group_size=-1, sym=False, format="gptq_v2", act_group_aware=False),
    "awq": autoawq(),
    "auto-round": auto_round(
        group_size=32,
        layer_config={
            "lm_head": {"bits": 8},
            "up_proj": {"group_size": 64},
            "v_proj": {"bits": 16},
        },
    ),
    "auto-round-awq": auto_round(group_size=32, sym=False),
    "auto-round-own": auto_round("auto_round:gptqmodel", group_size=32, sym=False),
    "compressed-ordered": compressed_in_order(),  # compressed-tensors 0.13
    "modelopt": modelopt("FP8_DEFAULT_CFG"),
    "modelopt-rows": modelopt("FP8_PER_CHANNEL_PER_TOKEN_CFG"),
}


def main(name):
    library, write = WRITERS[name]
    with tempfile.TemporaryDirectory() as scratch:
        source, out = f"{scratch}/source", f"{scratch}/out"
        model = write(source, _source(source), out)
        prompts = _tokens(1, 3, 12)
        with torch.no_grad():
            logprobs = model(prompts).logits[:, -1].double().log_softmax(-1).round(decimals=4)
        shutil.rmtree(FOLDER / name, ignore_errors=True)
        (FOLDER / name).mkdir(parents=True)
        for path in Path(out).rglob("*"):
            if path.name in _KEPT:
                shutil.copyfile(path, FOLDER / name / path.name)
    expected = {
        "library": f"{library} {version(library)}",
        "prompts": prompts.tolist(),
        "logprobs": logprobs.tolist(),
    }
    (FOLDER / name / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        main(name)
