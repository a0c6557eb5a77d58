"""Real architectures, tiny and random: cast, they give what they gave in fp32, with and without autocast."""

import contextlib
import copy

import pytest
import torch

from ampstep import OptimizerStep, cast_model

transformers = pytest.importorskip("transformers")

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ = {"vocab_size": 32, "d_model": 16, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1}
LAYERS = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
# The class of the model, that of its configuration, and options.
MODELS = {
    "llama": ("LlamaForCausalLM", "LlamaConfig", DECODER),
    "gemma2": ("Gemma2ForCausalLM", "Gemma2Config", DECODER),
    "qwen3": ("Qwen3ForCausalLM", "Qwen3Config", DECODER),
    "mixtral": ("MixtralForCausalLM", "MixtralConfig", DECODER | {"num_local_experts": 2}),
    "gpt2": ("GPT2LMHeadModel", "GPT2Config", {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2}),
    "gptj": (
        "GPTJForCausalLM",
        "GPTJConfig",
        {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "rotary_dim": 4},
    ),
    "neox": ("GPTNeoXForCausalLM", "GPTNeoXConfig", SIZES),
    "bloom": ("BloomForCausalLM", "BloomConfig", {"vocab_size": 32, "hidden_size": 16, "n_layer": 1, "n_head": 2}),
    "xglm": (
        "XGLMForCausalLM",
        "XGLMConfig",
        {"vocab_size": 32, "d_model": 16, "ffn_dim": 32, "num_layers": 1, "attention_heads": 2},
    ),
    "mamba": ("MambaForCausalLM", "MambaConfig", {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1}),
    "t5": (
        "T5ForConditionalGeneration",
        "T5Config",
        SEQ2SEQ | {"d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2},
    ),
    "bart": ("BartForConditionalGeneration", "BartConfig", SEQ2SEQ | LAYERS),
    "bert": ("BertForMaskedLM", "BertConfig", SIZES),
    "vit": ("ViTForImageClassification", "ViTConfig", SIZES | {"image_size": 8, "patch_size": 4}),
    "resnet": (
        "ResNetForImageClassification",
        "ResNetConfig",
        {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]},
    ),
}
DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def build(name):
    model_class, config_class, options = MODELS[name]
    model = getattr(transformers, model_class)(getattr(transformers, config_class)(**options)).eval()
    if model.main_input_name == "pixel_values":
        return model, {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}
    tokens = torch.randint(3, 32, (2, 6))
    mask = torch.tensor([[1] * 6, [0] + [1] * 5])
    return model, {"input_ids": tokens, "attention_mask": mask, "labels": tokens}


@DTYPES
@pytest.mark.parametrize("name", MODELS)
def test_it_runs_generates_and_trains(name, dtype, device):
    reference, inputs = build(name)
    model = cast_model(copy.deepcopy(reference), dtype)
    for (key, buffer), original in zip(model.named_buffers(), reference.buffers(), strict=True):
        assert buffer.dtype is original.dtype and torch.equal(buffer, original), key
    expected = reference(**inputs).logits[0]
    for context in (contextlib.nullcontext(), torch.autocast(device, dtype)):
        with context:
            error = (model(**inputs).logits[0] - expected).norm() / expected.norm()
            if model.can_generate():
                prompt = {key: inputs[key] for key in ("input_ids", "attention_mask")}
                assert model.generate(**prompt, max_new_tokens=3, min_new_tokens=3, pad_token_id=0).shape[1] >= 4
        assert error < 8 * torch.finfo(dtype).eps
    step = OptimizerStep(torch.optim.SGD(model.parameters(), lr=0.01), model, loss_scale=16.0)
    assert step(lambda: model(**inputs).loss).updated


@DTYPES
def test_the_rotary_cosine_at_position_4000(dtype):
    rotary = cast_model(build("llama")[0], dtype).model.rotary_emb
    cosine, _ = rotary(torch.zeros(1), torch.tensor([[4000]]))
    expected = (4000 * 10000 ** -torch.arange(0, 1, 1 / 4, dtype=torch.float64)).cos()
    torch.testing.assert_close(cosine[0, 0, :4].double(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("cast_first", [False, True])
def test_lora_on_a_cast_model(cast_first):
    peft = pytest.importorskip("peft")
    model, inputs = build("llama")
    expected = model(**inputs).loss.item()
    model = cast_model(model, torch.bfloat16) if cast_first else model
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    model = model if cast_first else cast_model(model, torch.bfloat16)
    step = OptimizerStep(torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.05), model)
    losses = [step(lambda: model(**inputs).loss).loss for _ in range(5)]
    assert losses[0] == pytest.approx(expected, rel=0.01) and losses[-1] < losses[0]
    assert model.merge_and_unload()(**inputs).loss.item() < losses[0]
