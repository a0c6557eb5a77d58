"""The bytes that real architectures allocate at their peak, beside what `print(step)` expects.

    python -m bench.peaks    # rewrites the table of docs/performance.md

It counts the tensors that are alive after each of torch's operations, as a GPU's allocator would. A micro-batch has
four tokens, so that activations are next to nothing.
"""

import argparse
import re
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

from ampstep import OptimizerStep
from bench.report import DOCS, rewrite, table
from tests.memory import Alive

WRAPPERS = {"one process": None, "DDP": "ddp", "FSDP2": "fsdp"}


class Matrices(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(8))) for _ in range(48)
        )

    def forward(self, input_ids, labels):
        values = torch.ones(1, self.layers[0][0].in_features, dtype=torch.bfloat16)
        for layer in self.layers:
            values = layer(values)
        return {"loss": values.float().sum()}


def smollm2(small):
    """SmolLM2-135M, whose tied embedding is 21% of it."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    counts = {"vocab_size": 6144, "num_hidden_layers": 3} if small else {"vocab_size": 49152, "num_hidden_layers": 30}
    return AutoModelForCausalLM.from_config(LlamaConfig(**sizes, **counts, tie_word_embeddings=True, use_cache=False))


def mixture(small):
    """A Qwen3-MoE of two layers. The largest tensor, which holds half of a layer's experts, is 31% of it."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
    counts = {"vocab_size": 1024, "num_experts": 32} if small else {"vocab_size": 12288, "num_experts": 256}
    config = Qwen3MoeConfig(**sizes, **counts, num_hidden_layers=2, num_experts_per_tok=2, use_cache=False)
    return AutoModelForCausalLM.from_config(config, experts_implementation="grouped_mm")


MODELS = {"384 equal matrices": lambda small: Matrices(256 if small else 512), "SmolLM2": smollm2, "Qwen3-MoE": mixture}


def expected_peak(step, place="device"):
    return int(re.search(rf"^  {place} .* ([\d,]+) bytes$", str(step), re.MULTILINE)[1].replace(",", ""))


def wrapped(model, wrapper):
    if wrapper == "fsdp":
        for each in [*getattr(model, "model", model).layers, model]:
            fully_shard(each, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return DistributedDataParallel(model) if wrapper == "ddp" else model


def measure(name, wrapper, storage="24/8/8", small=False):
    """The measured and the expected peak on this rank, in bytes for each parameter of the whole model."""
    with torch.device("meta"):
        model = MODELS[name](small).bfloat16()
    with Alive(count := sum(each.numel() for each in model.parameters())) as alive:
        model.to_empty(device="cpu")
        getattr(model, "tie_weights", list)()
        for each in (*model.parameters(), *model.buffers()):
            each.data.fill_(0.002)
        model = wrapped(model, wrapper)
        options = {"storage": storage, "accumulation_steps": 2, "max_grad_norm": 1.0}
        step = OptimizerStep(torch.optim.AdamW(model.parameters()), model, **options)
        expected, tokens = expected_peak(step) / count, torch.arange(4).view(1, 4)
        for _ in range(4):
            step(model(input_ids=tokens, labels=tokens)["loss"])
    assert step.updates == 2
    return alive.per_parameter(), expected


def _on_rank(rank, store, options):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.set_num_threads(1)
    rows = []
    for name in MODELS:
        cells = (measure(name, wrapper, options.storage, options.small) for wrapper in ("ddp", "fsdp"))
        rows.append([name, *("{:.2f} ({:.2f})".format(*each) for each in (options.alone[name], *cells))])
    if rank == 0:
        print(text := table(["", *WRAPPERS], rows))
        if options.storage == "24/8/8" and not options.small:
            rewrite(options.docs / "performance.md", {"peaks": text})
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", default="24/8/8", type=lambda text: None if text == "default" else text)
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--docs", type=Path, default=DOCS)
    options = parser.parse_args()
    options.alone = {name: measure(name, None, options.storage, options.small) for name in MODELS}
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_on_rank, (Path(folder, "store"), options), nprocs=2)


if __name__ == "__main__":
    main()
