"""diffusers' `EMAModel` and `cast_training_params` beside masters, and the manual's script with a real UNet."""

import pytest
import torch

pytest.importorskip("accelerate")

from safetensors.torch import load_file

from ampstep import EMA, OptimizerStep
from ampstep.storage import packs
from tests.integrations.accelerate_runs import LR, STORAGES, Ours, Stock, Weights, assert_follows, flat, masters
from tests.integrations.manual import run_section
from tests.integrations.support import forget_accelerator
from tests.memory import Alive
from tests.support import assert_same

# Importing diffusers takes seconds.
pytestmark = [pytest.mark.cpu_only, pytest.mark.full]


@pytest.fixture
def utils():
    return pytest.importorskip("diffusers.training_utils")


def joined(tensors):
    return torch.cat([each.flatten() for each in tensors])


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("foreach", [False, True])
def test_both_averages_follow_fp32_through_validations(storage, foreach, utils):
    stock = Stock()
    expected = utils.EMAModel(stock.model.parameters(), foreach=foreach)
    for index in range(20):
        expected.step(stock.train(index, index + 1).model.parameters())
    hook = EMA(expected.get_decay)
    run = Ours(storage, step_options={"hooks": [hook]})
    with run.step.fp32_weights():
        ema = utils.EMAModel(run.model.parameters(), foreach=foreach)
    for index in range(20):
        with run.train(index, index + 1).step.fp32_weights():
            ema.step(run.model.parameters())
        ema.store(run.model.parameters())
        ema.copy_to(run.model.parameters())
        assert torch.equal(flat(run.model), joined(ema.shadow_params).bfloat16().float())
        ema.restore(run.model.parameters())
    assert_follows(joined(ema.shadow_params), joined(expected.shadow_params), storage)
    torch.testing.assert_close(joined(hook.state_dict()["parameters"].values()), joined(ema.shadow_params))
    assert_same(run.weights(), Ours(storage).train(0, 20).weights())


def test_cast_training_params_before_the_step(utils):
    model = Weights(torch.bfloat16)
    utils.cast_training_params(model)
    step = OptimizerStep(optimizer := torch.optim.AdamW(model.parameters(), LR), model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.9)
    for index in range(8):
        step(model(index))
        scheduler.step()
    assert_follows(masters(step, model), Stock().train(0, 8).weights())


@pytest.mark.parametrize(("kind", "peak"), [("EMAModel", 13.03), ("hook", 11.03)])
def test_the_memory_of_an_average_under_compact(kind, peak, utils, monkeypatch):
    monkeypatch.setattr(packs, "CAPACITY", {"cpu": 2048, "other": 2048})
    with Alive(64 * 2**11) as alive:
        model = torch.nn.ParameterList(torch.ones(2**11, dtype=torch.bfloat16) for _ in range(64))
        hooks = [EMA(0.9)] if kind == "hook" else []
        step = OptimizerStep(torch.optim.AdamW(model.parameters()), model, storage="24/8", hooks=hooks)
        with step.fp32_weights():
            ema = utils.EMAModel([] if hooks else model.parameters())
        for _ in range(2):
            step(sum(p.sum().float() for p in model))
            if not hooks:
                with step.fp32_weights():
                    ema.step(model.parameters())
    assert alive.per_parameter() == pytest.approx(peak, abs=0.4)


def make_unet():
    from diffusers import UNet2DModel

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (8,)}
    unet = UNet2DModel(
        in_channels=1, out_channels=1, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks
    )
    return unet.bfloat16().float()


@pytest.mark.parametrize("storage", [None, "24/8"])
def test_the_manuals_script(storage, utils, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    batches = [(noise + 1, torch.tensor([3, 500]), noise) for noise in torch.randn(8, 2, 1, 4, 4)]

    def run(loader, resume_from=None):
        forget_accelerator()
        given = {"make_unet": make_unet, "storage": storage, "validate": lambda unet: unet(*batches[0][:2])}
        run_section("accelerate.md", "diffusers and `EMAModel`", loader=loader, resume_from=resume_from, **given)
        return {name: each.clone() for name, each in load_file("export/diffusion_pytorch_model.safetensors").items()}

    unet = make_unet()
    optimizer, ema = torch.optim.AdamW(unet.parameters(), lr=1e-5), utils.EMAModel(unet.parameters())
    for noisy, timesteps, noise in batches:
        torch.nn.functional.mse_loss(unet(noisy, timesteps).sample, noise).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ema.step(unet.parameters())
    exported, expected = run(batches), joined(ema.shadow_params)
    error = (joined(exported[name] for name, _ in unet.named_parameters()) - expected).norm()
    assert error < 0.1 * (expected - flat(make_unet())).norm()
    run(batches[:3])
    assert_same(run(batches[3:], "checkpoint"), exported)
    assert [each.message for each in caplog.records if each.name == "ampstep"] == []
