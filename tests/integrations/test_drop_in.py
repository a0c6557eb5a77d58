"""Tools that build `ampstep.optim`'s classes from a name, unedited: training, a save and a resume."""

import pytest
import torch
from torch import nn

import ampstep
from tests.support import assert_same

pytestmark = pytest.mark.cpu_only
each_storage = pytest.mark.parametrize("storage", [None, "24/8"])


def masters_of(optimizer):
    with optimizer.fp32_weights():
        return [p.detach().clone() for group in optimizer.param_groups for p in group["params"]]


def trainer_with(kind, folder, dtype, resume=None, keywords=None, **arguments):
    transformers = pytest.importorskip("transformers")
    from tests.integrations.trainer_runs import gpt2, trained

    options = {"optimizer_cls_and_kwargs": (kind, {"lr": 2e-5, **(keywords or {})})}
    return trained(transformers.Trainer, folder, gpt2(dtype), options=options, resume=resume, **arguments)


def test_the_stock_trainer_moves_a_bf16_model_as_it_moves_an_fp32_one(tmp_path):
    def flat(trainer):
        optimizer = trainer.optimizer.optimizer
        found = masters_of(optimizer) if hasattr(optimizer, "fp32_weights") else None
        return torch.cat([p.flatten() for p in found or [p for g in optimizer.param_groups for p in g["params"]]])

    start = flat(trainer_with(torch.optim.AdamW, tmp_path, torch.float32, keywords={"lr": 0.0}, max_steps=1))
    expected = flat(trainer_with(torch.optim.AdamW, tmp_path, torch.float32))
    errors = [
        (flat(trainer_with(kind, tmp_path, torch.bfloat16)) - expected).norm() / (expected - start).norm()
        for kind in (ampstep.optim.AdamW, torch.optim.AdamW)
    ]
    assert errors[0] < 0.1 and errors[1] > 0.5


@each_storage
@pytest.mark.parametrize("keywords", [{}, {"max_grad_norm": 0.9}], ids=str)
def test_the_stock_trainer_resumes_exactly(storage, keywords, tmp_path):
    arguments = {"keywords": {"storage": storage, **keywords}, "save_strategy": "steps", "save_steps": 4}
    whole = trainer_with(ampstep.optim.AdamW, tmp_path, torch.bfloat16, **arguments)
    resumed = trainer_with(ampstep.optim.AdamW, tmp_path, torch.bfloat16, tmp_path / "checkpoint-4", **arguments)
    assert_same(*(masters_of(each.optimizer.optimizer) for each in (resumed, whole)))


@each_storage
def test_pytorch_lightning_in_bf16_true(storage, tmp_path):
    """Each update takes 1e-4 from weights of 1, which bf16 cannot hold."""
    lightning = pytest.importorskip("pytorch_lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(300))

        def training_step(self, batch):
            return self.weight.float().sum()

        def configure_optimizers(self):
            return ampstep.optim.AdamW(self.parameters(), lr=1e-4, weight_decay=0, storage=storage)

    def fit(epochs, **resume):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        options = {"precision": "bf16-true", "gradient_clip_val": 1.0, "accumulate_grad_batches": 2, **quiet}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **options)
        trainer.fit(Module(), torch.utils.data.DataLoader(range(6)), **resume)
        return trainer

    (first := fit(1)).save_checkpoint(tmp_path / "last.ckpt")
    saved = torch.load(tmp_path / "last.ckpt")
    assert_same([ampstep.fp32_state_dict(saved["state_dict"], saved)["weight"]], masters_of(first.optimizers[0]))
    resumed, whole = (masters_of(each.optimizers[0]) for each in (fit(2, ckpt_path=tmp_path / "last.ckpt"), fit(2)))
    assert_same(resumed, whole)
    assert whole[0].mean().item() == pytest.approx(1 - 6e-4, abs=2e-5)


@each_storage
def test_stable_baselines3(storage, tmp_path):
    baselines = pytest.importorskip("stable_baselines3")

    def learnt(kind, **keywords):
        policy = {"optimizer_class": kind, "optimizer_kwargs": {"eps": 1e-5, **keywords}, "net_arch": [16]}
        options = {"n_steps": 32, "batch_size": 16, "n_epochs": 2, "seed": 0, "device": "cpu"}
        return baselines.PPO("MlpPolicy", "CartPole-v1", policy_kwargs=policy, **options).learn(64)

    ours, expected = learnt(ampstep.optim.Adam, storage=storage), learnt(torch.optim.Adam)
    close = {"rtol": 0, "atol": 5e-4 if storage else 1e-6}
    torch.testing.assert_close(ours.policy.state_dict(), expected.policy.state_dict(), **close)
    ours.save(tmp_path / "ppo")
    loaded = baselines.PPO.load(tmp_path / "ppo", ours.get_env(), device="cpu")
    for each in (loaded, ours):
        each.set_random_seed(1)
        each.learn(32)
    assert_same(loaded.policy.state_dict(), ours.policy.state_dict())


@pytest.mark.parametrize("is_partial", [False, True])
def test_a_hydra_target(is_partial, tmp_path):
    hydra = pytest.importorskip("hydra.utils")
    from omegaconf import OmegaConf

    config = OmegaConf.create("{_target_: ampstep.optim.AdamW, lr: 1e-4, betas: [0.9, 0.95], storage: 24/8}")

    def job():
        model = nn.ParameterList([torch.ones(300, dtype=torch.bfloat16)])
        if is_partial:
            return model, hydra.instantiate(config, _partial_=True)(model.parameters())
        return model, hydra.instantiate(config, params=model.parameters())

    def train(model, optimizer):
        for _ in range(3):
            model[0].grad = torch.ones_like(model[0])
            optimizer.step()
        return masters_of(optimizer)

    whole, resumed = job(), job()
    assert train(*whole)[0].mean().item() == pytest.approx(1 - 3e-4, abs=2e-5)
    torch.save([each.state_dict() for each in whole], tmp_path / "both.pt")
    for each, state in zip(resumed, torch.load(tmp_path / "both.pt", weights_only=False), strict=True):
        each.load_state_dict(state)
    assert_same(train(*resumed), train(*whole))
