"""Trainer on two ranks through the best model, a second phase and the export, beside the stock Trainer in fp32."""

import importlib.util

import pytest
import torch
import torch.distributed as dist

from tests.integrations.support import fresh_frameworks
from tests.support import assert_same

MISSING = [name for name in ("accelerate", "transformers") if importlib.util.find_spec(name) is None]
pytestmark = [pytest.mark.ranks(2), pytest.mark.skipif(bool(MISSING), reason=f"{MISSING} not installed")]
WRAPPERS = [pytest.param("ddp", marks=pytest.mark.cpu_only), pytest.param("fsdp", marks=pytest.mark.cuda_only)]


@pytest.mark.parametrize("storage", [None, "32/8"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.full
def test_the_best_model_and_a_phase_after_it(wrapper, storage, tmp_path):
    from safetensors.torch import load_file
    from transformers import Trainer

    from ampstep.integrations.transformers import AmpStepTrainer
    from tests.integrations.sharded_runs import llama
    from tests.integrations.trainer_runs import best_after, build, distance, exact_weights

    def run(kind, dtype, **step):
        arguments, options = best_after(2)
        arguments |= {"learning_rate": 2e-5, "warmup_steps": 0, "max_steps": 4}
        arguments |= {"use_cpu": False, "fsdp": True} if wrapper == "fsdp" else {"auto_find_batch_size": True}
        trainer = build(kind, tmp_path / kind.__name__, llama(dtype), options=options | step, **arguments)
        trainer.train()
        dist.barrier()
        trainer.train()
        return trainer, {name: each.cpu() for name, each in exact_weights(trainer).items()}

    with fresh_frameworks(), torch.device("cpu"):
        _, expected = run(Trainer, torch.float32)
        trainer, found = run(AmpStepTrainer, torch.bfloat16, step_options={"storage": storage})
        assert distance(found, expected, dict(llama().named_parameters())) < 0.1
        with trainer.step.fp32_weights():
            trainer.save_model(str(tmp_path / "exported"))
        dist.barrier()
        exported = load_file(tmp_path / "exported" / "model.safetensors")
        assert_same({name: exported[name] for name in found}, found)
    return {name: each.tolist() for name, each in found.items()}
