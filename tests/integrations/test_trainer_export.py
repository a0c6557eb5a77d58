"""`fp32_state_dict` on the files that Trainer writes."""

import pytest
import torch

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from safetensors.torch import load_file

from ampstep import Compact, fp32_state_dict
from ampstep.integrations.transformers import AmpStepTrainer
from tests.integrations.trainer_runs import gpt2, trained
from tests.support import assert_same

pytestmark = pytest.mark.cpu_only
each_storage = pytest.mark.parametrize("storage", [None, Compact(24, 8)], ids=["default", "24-8"])


def exported(folder, model, storage, file):
    options = {"step_options": {"storage": storage}}
    trainer = trained(AmpStepTrainer, folder, model, options=options, max_steps=3, save_strategy="steps", save_steps=3)
    state = torch.load(folder / "checkpoint-3/ampstep.pt", weights_only=True)
    return trainer, fp32_state_dict(load_file(folder / "checkpoint-3" / file), state)


@each_storage
def test_a_model_with_tied_weights(storage, tmp_path):
    trainer, found = exported(tmp_path, gpt2(torch.bfloat16), storage, "model.safetensors")
    plain = gpt2()
    assert len(plain.load_state_dict(found, strict=False).missing_keys) == 1
    with trainer.step.fp32_weights():
        assert_same(plain.state_dict(), trainer.model.state_dict())


@each_storage
def test_a_peft_adapter(storage, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, modules_to_save=["ln_f"])
    model = peft.get_peft_model(gpt2(torch.bfloat16), config, autocast_adapter_dtype=False)
    trainer, found = exported(tmp_path, model, storage, "adapter_model.safetensors")
    with trainer.step.fp32_weights():
        assert_same(found, peft.get_peft_model_state_dict(model))
    assert not any(torch.equal(each, each.bfloat16().float()) for each in found.values())
