"""A bf16 model beside the stock Trainer's fp32 run, at a learning rate whose updates bf16 alone would round away."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")

from peft import optimizers as pefts
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from ampstep import UnsupportedError
from ampstep.integrations.transformers import AmpStepTrainer
from tests.integrations.sharded_runs import llama
from tests.integrations.trainer_runs import best_after, build, distance, exact_weights, rows
from tests.support import assert_same

pytestmark = [pytest.mark.cpu_only, pytest.mark.full]
# With 24 bits, the rounding of the adapters' large weights would show in so few and so small updates.
each_storage = pytest.mark.parametrize("storage", [None, "32/8"])
GENTLY = {"learning_rate": 2e-5, "warmup_steps": 0, "max_steps": 4, "lr_scheduler_type": "constant"}
CLOSE = 0.1
"""The gradients of a bf16 model differ by a few per cent. A run that loses its masters is off by 0.5 or more."""


def assert_follows(job, storage, *, lora=False):
    """`job(make, model)` returns a trainer that it has made by `make(folder, model, **arguments)` and trained."""

    def run(kind, dtype, **step):
        def make(folder, model, options=None, **arguments):
            options = {"eval_dataset": rows(2), **step, **(options or {})}
            return build(kind, folder / kind.__name__, model, options=options, **{**GENTLY, **arguments})

        return exact_weights(job(make, llama(dtype, lora=lora)))

    expected = run(transformers.Trainer, torch.float32)
    found = run(AmpStepTrainer, torch.bfloat16, step_options={"storage": storage})
    assert distance(found, expected, dict(llama(lora=lora).named_parameters())) < CLOSE


def twice(trainer):
    trainer.train()
    trainer.evaluate()
    trainer.train()
    trainer.evaluate()
    return trainer


ARGUMENTS = {
    "defaults": {},
    "compiled": {"torch_compile_backend": "eager"},
    "bf16 autocast and neftune": {"bf16": True, "neftune_noise_alpha": 1e-3},
    "rmsprop": {"optim": "rmsprop"},
    "adagrad": {"optim": "adagrad"},
}


@each_storage
@pytest.mark.parametrize("name", ARGUMENTS)
def test_two_phases(name, storage, tmp_path):
    assert_follows(lambda make, model: twice(make(tmp_path, model, **ARGUMENTS[name])), storage)


PACKAGES = {
    "adafactor": "transformers",
    "adamw_bnb_8bit": "bitsandbytes",
    "adamw_torch_8bit": "torchao",
    "apollo_adamw": "apollo_torch",
    "galore_adamw": "galore_torch",
    "schedule_free_adamw": "schedulefree",
    "stable_adamw": "optimi",
}


@pytest.mark.parametrize("optim", PACKAGES)
def test_other_packages_optimizers_through_a_resume_and_a_second_phase(optim, tmp_path):
    pytest.importorskip(PACKAGES[optim])
    arguments = {"optim": optim, "save_strategy": "steps", "save_steps": 3, "eval_strategy": "steps", "eval_steps": 3}
    is_low_rank = optim.startswith(("apollo", "galore"))
    if is_low_rank:  # These two skip the resume.
        arguments = {"optim": optim, "optim_args": "rank=2,scale=1", "optim_target_modules": ["up_proj"]}

    def job(make, model):
        if not is_low_rank:
            make(tmp_path, llama(model.dtype), **arguments, max_steps=3).train()
        trainer = make(tmp_path, model, **arguments)
        trainer.train(resume_from_checkpoint=not is_low_rank)
        trainer.train()
        trainer.evaluate()
        return trainer

    with torch.compiler.set_stance("force_eager"):  # torchao compiles its update.
        assert_follows(job, None)


def test_a_schedule_free_optimizer_switches_on_the_masters_after_training(tmp_path):
    pytest.importorskip("schedulefree")
    assert_follows(lambda make, model: twice(make(tmp_path, model, optim="schedule_free_adamw")), None)


@each_storage
@pytest.mark.parametrize("lora", [False, True])
def test_the_best_model_and_a_phase_after_it(lora, storage, tmp_path):
    def job(make, model):
        arguments, options = best_after(2)
        trainer = make(tmp_path, model, options, **arguments, max_steps=6, label_names=["labels"])
        trainer.train()
        trainer.train()
        assert {each.dtype for each in model.parameters()} == {model.dtype}
        return trainer

    assert_follows(job, storage, lora=lora)


PEFTS = {
    "lora+": lambda model: pefts.create_loraplus_optimizer(model, torch.optim.AdamW, lr=5e-6, loraplus_lr_ratio=4),
    "lora-fa": lambda model: pefts.create_lorafa_optimizer(model, lr=2e-5),
    "riemannian": lambda model: pefts.create_riemannian_optimizer(model, torch.optim.AdamW, lr=2e-5, eps=1e-3),
}


@pytest.mark.parametrize(("name", "storage"), [*((name, None) for name in PEFTS), ("lora+", "32/8")])
def test_pefts_optimizers_through_a_resume(name, storage, tmp_path):
    def job(make, model):
        def trainer_on(model, **arguments):
            return make(tmp_path, model, {"optimizers": (PEFTS[name](model), None)}, **arguments)

        trainer_on(llama(model.dtype, lora=True), save_strategy="steps", save_steps=2, max_steps=2).train()
        (trainer := trainer_on(model)).train(resume_from_checkpoint=True)
        return trainer

    assert_follows(job, storage, lora=True)


@each_storage
def test_switching_between_adapters(storage, tmp_path):
    def job(make, model):
        dtype = model.dtype
        model.add_adapter("other", model.peft_config["default"])
        state = model.state_dict()
        for name, each in model.named_parameters():
            each.data = state[name.replace(".other.", ".default.")].to(dtype, copy=True)
        adapters = [each for name, each in model.named_parameters() if "lora_" in name]
        trainer = make(tmp_path, model, {"optimizers": (torch.optim.AdamW(adapters, 2e-5, eps=1e-3), None)})
        for name in ("default", "other", "default"):
            model.set_adapter(name)
            trainer.train()
        model.delete_adapter("other")
        return trainer

    assert_follows(job, storage, lora=True)


@each_storage
def test_the_stock_trainer_resumes_a_bf16_model_with_our_moments(storage, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 2}
    options = {"step_options": {"storage": storage}}
    (ours := build(AmpStepTrainer, tmp_path, llama(torch.bfloat16), options=options, **saving)).train()
    stock = build(transformers.Trainer, tmp_path, llama(torch.bfloat16), max_steps=3)
    stock.add_callback(recorder := transformers.TrainerCallback())
    loaded = []
    recorder.on_train_begin = lambda *_, optimizer, **__: loaded.extend(
        each["exp_avg_sq"].clone() for each in optimizer.state.values()
    )
    stock.train(resume_from_checkpoint=True)
    moments = ours.optimizer.state_dict()["state"]
    assert_same(loaded, [moments[index]["exp_avg_sq"].bfloat16() for index in moments])
    assert stock.state.global_step == 3


def test_a_layerwise_optimizer_is_refused(tmp_path):
    options = {"optimizers": (LayerWiseDummyOptimizer({}), None)}
    with pytest.raises(UnsupportedError, match="Leave '_layerwise' out"):
        build(AmpStepTrainer, tmp_path, options=options, max_steps=1).train()


def test_lomo_is_refused(tmp_path):
    model = llama()
    options = {"optimizers": (torch.optim.SGD(model.parameters()), None)}  # So that its package is not needed.
    with pytest.raises(UnsupportedError, match="LOMO"):
        build(AmpStepTrainer, tmp_path, model, options=options, optim="lomo").train()
