"""Frameworks keep state for the whole process, and read their rank from the environment."""

import os
import sys
from contextlib import contextmanager
from functools import wraps
from unittest import mock

import torch
import torch.distributed as dist


def forget_accelerator():
    if (state := sys.modules.get("accelerate.state")) is not None:
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@contextmanager
def fresh_frameworks():
    """On a rank of the tests' pool, it also says what torchrun would. The process group is there already."""
    variables, threads = {}, torch.get_num_threads()
    if dist.is_available() and dist.is_initialized():
        variables = dict.fromkeys(("RANK", "LOCAL_RANK"), str(dist.get_rank()))
        variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(dist.get_world_size()))
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "OMP_NUM_THREADS": "1"}
    forget_accelerator()
    try:
        with mock.patch.dict(os.environ, variables):
            yield
    finally:
        forget_accelerator()
        torch.set_num_threads(threads)


def as_under_torchrun(test):
    """There, no default device is set."""

    @wraps(test)
    def wrapped(**arguments):
        with fresh_frameworks(), torch.device("cpu"):
            return test(**arguments)

    return wrapped


def small_mixture():
    """A Qwen3-MoE. Its file has keys for each expert, where the model has one for all."""
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8, "head_dim": 8}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 4}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(Qwen3MoeConfig(**sizes, **counts, num_experts_per_tok=2, use_cache=False))
