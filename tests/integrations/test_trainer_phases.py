"""Training more than once. Each update takes 2e-4 off each weight, so the expected values are sums."""

import copy
import gc
import json
import math
import pickle
import weakref

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from ampstep import EMA, History, LossScale
from ampstep.integrations.transformers import AmpStepTrainer
from tests.integrations.trainer_runs import SLOWLY, Line, best_after, build, exact_weights

pytestmark = pytest.mark.cpu_only
each_storage = pytest.mark.parametrize("storage", [None, "32/8"])
SAVING = {"save_strategy": "steps", "save_steps": 2}


def trainer_on(model, folder, storage=None, *, step=None, options=None, **arguments):
    options = {"step_options": {"storage": storage, **(step or {})}, **(options or {})}
    return build(AmpStepTrainer, folder, model, options=options, **{**SLOWLY, "max_steps": 5, **arguments})


def assert_at(trainer, first, second=None):
    found = [each.double().mean().item() for each in exact_weights(trainer).values()]
    assert found == pytest.approx([first, first if second is None else second], abs=3e-6)


def average_of(ema):
    return ema.state_dict()["parameters"]["first"][0].item()


def average_after(updates, rate=2e-4):
    """That of `EMA(0.5)`."""
    average = 1 - rate
    for update in range(2, updates + 1):
        average = (average + 1 - rate * update) / 2
    return pytest.approx(average, abs=3e-6)


def run_out_of_memory_once(trainer, *, at_call):
    calls = []

    def count(*_):
        calls.append(None)
        if len(calls) == at_call:
            raise RuntimeError("CUDA out of memory.")

    trainer.model.register_forward_pre_hook(count)


@each_storage
@pytest.mark.parametrize("calls", [2, pytest.param(8, marks=pytest.mark.full)])
def test_each_call_of_train_goes_on_from_the_masters(calls, storage, tmp_path):
    ema = EMA(0.5)
    trainer = trainer_on(Line(), tmp_path, storage, step={"hooks": [ema]})
    for _ in range(calls):
        trainer.train()
    assert_at(trainer, 1 - calls * 1e-3)
    assert average_of(ema) == average_after(5 * calls) and trainer.step.updates == trainer.state.global_step == 5


@each_storage
@pytest.mark.parametrize("new", ["optimizer", "trainer", "trainer and storage"])
def test_a_phase_with_something_new(new, storage, tmp_path):
    trainer = trainer_on(Line(), tmp_path, storage)
    trainer.train()
    old = weakref.ref(trainer.step)
    if new == "optimizer":
        trainer.optimizer = None
    else:
        trainer = trainer_on(trainer.model, tmp_path, storage if new == "trainer" else None if storage else "32/8")
    trainer.train()
    assert_at(trainer, 0.998)
    assert old() is None


@each_storage
def test_a_frozen_weight_keeps_its_master_even_if_the_optimizer_lacks_it(storage, tmp_path, caplog):
    trainer = trainer_on(Line(), tmp_path, storage)
    trainer.train()
    trainer.model.second.requires_grad_(False)
    trainer.train()
    assert_at(trainer, 0.998, 0.999)
    trainer.optimizer = None
    trainer.train()
    assert_at(trainer, 0.997, 0.999)
    trainer.model.second.requires_grad_(True)
    trainer.optimizer = None
    trainer.train()
    assert_at(trainer, 0.996, 0.998)
    assert "low bits" not in caplog.text


@each_storage
def test_a_load_between_two_calls_leaves_no_low_bits_of_the_first(storage, tmp_path):
    trainer = trainer_on(Line(), tmp_path, storage)
    trainer.train()
    trainer.model.load_state_dict({"first": Line().first * 0.75}, strict=False)
    trainer.train()
    assert_at(trainer, 0.749, 0.998)
    trainer.model.load_state_dict({name: torch.full((8,), 1.003) for name in ("first", "second")})
    trainer.train()
    assert_at(trainer, 1.002)


@each_storage
def test_a_deleted_trainer_leaves_its_masters_with_the_model(storage, tmp_path):
    trainer = trainer_on(model := Line(), tmp_path, storage)
    trainer.train()
    assert pickle.loads(pickle.dumps(model)).first[0] == copy.deepcopy(model).first[0] == 1
    del trainer
    (trainer := trainer_on(model, tmp_path, storage)).train()
    assert_at(trainer, 0.998)


def test_an_optimizer_that_passes_to_a_new_trainer_keeps_its_fp32_state(tmp_path):
    optimizer = torch.optim.SGD((model := Line()).parameters(), lr=2e-4, momentum=0.9)
    for _ in range(2):
        trainer = trainer_on(model, tmp_path, options={"optimizers": (optimizer, None)})
        trainer.train()
    assert optimizer.state[model.first]["momentum_buffer"][0].item() == pytest.approx(10 * (1 - 0.9**10), rel=1e-6)


@each_storage
def test_a_cast_for_evaluation_to_another_dtype_leaves_a_model_that_trains(storage, tmp_path):
    trainer = trainer_on(Line(), tmp_path, storage, step={"loss_scale": 1}, fp16_full_eval=True)
    trainer.train()
    trainer.evaluate(trainer.train_dataset[:2])
    trainer.train()
    assert trainer.step.precision == "fp16-master"
    assert_at(trainer, 0.999)


def test_the_loss_scale_goes_on(tmp_path):
    trainer = trainer_on(Line(torch.float16), tmp_path, step={"loss_scale": LossScale(2.0**17)})
    for skips in (2, 0):  # A gradient of 1 overflows fp16 at 2**17 and at 2**16.
        trainer.train()
        assert (trainer.step.skips, trainer.step.loss_scale) == (skips, 2**15)
    assert_at(trainer, 1 - 8 * 2e-4)


@each_storage
@pytest.mark.parametrize("flag", ["bf16_full_eval", "bf16"])
def test_evaluating_between_two_calls(flag, storage, tmp_path):
    trainer = trainer_on(Line(), tmp_path, storage, **{flag: True})
    trainer.train()
    trainer.evaluate(trainer.train_dataset[:2])
    trainer.train()
    assert_at(trainer, 0.998)


@each_storage
def test_a_retry_with_a_smaller_batch(storage, tmp_path):
    """As with the stock Trainer, the updates of the attempt that failed stay. Its open window does not."""
    trainer = trainer_on(Line(), tmp_path, storage, auto_find_batch_size=True, gradient_accumulation_steps=2)
    run_out_of_memory_once(trainer, at_call=8)
    trainer.train()
    assert trainer.state.train_batch_size == 1
    assert_at(trainer, 1 - (3 + 5) * 2e-4)


@each_storage
@pytest.mark.parametrize("updates", [0, 2])
def test_a_retry_after_a_resume(updates, storage, tmp_path, caplog):
    trainer_on(Line(), tmp_path, storage, max_steps=2, **SAVING).train()
    trainer = trainer_on(Line(), tmp_path, storage, auto_find_batch_size=True)
    run_out_of_memory_once(trainer, at_call=updates + 1)
    trainer.train(resume_from_checkpoint=True)
    assert_at(trainer, 1 - (5 + updates) * 2e-4)
    assert trainer.step.updates == 5 + updates and not [each for each in caplog.records if each.name == "ampstep"]


@each_storage
def test_a_trial_inherits_nothing(storage, tmp_path):
    ema, history = EMA(0.5), History()
    step = {"storage": storage, "hooks": [ema, history]}
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True, max_steps=3, disable_tqdm=True, **SLOWLY)
    data = [{"input_ids": torch.zeros(1), "labels": torch.zeros(1)}] * 8
    trainer = AmpStepTrainer(args=arguments, model_init=lambda: Line(), train_dataset=data, step_options=step)
    trainer.train()
    old = weakref.ref(trainer.model)
    trainer.train()
    assert_at(trainer, 0.9994)
    gc.collect()
    assert average_of(ema) == average_after(3) and len(history.points) == 3 and old() is None


@each_storage
@pytest.mark.parametrize("save_only_model", [False, True])
def test_a_resume_on_a_trainer_that_has_trained(save_only_model, storage, tmp_path):
    ema = EMA(0.5)
    trainer = trainer_on(Line(), tmp_path, storage, step={"hooks": [ema]}, save_only_model=save_only_model, **SAVING)
    trainer.train()
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_at(trainer, 0.9994 if save_only_model else 0.999)
    assert average_of(ema) == average_after(3 if save_only_model else 5)


@each_storage
@pytest.mark.parametrize("best", [2, 6])
def test_the_best_model_has_its_own_masters(best, storage, tmp_path, caplog):
    (arguments, options), ema = best_after(best), EMA(0.5)
    trainer = trainer_on(Line(), tmp_path, storage, step={"hooks": [ema]}, options=options, max_steps=6, **arguments)
    trainer.train()
    assert_at(trainer, 1 - best * 2e-4)
    assert trainer.step.updates == 6 and average_of(ema) == average_after(6)
    trainer.args.load_best_model_at_end = False
    trainer.train()
    assert_at(trainer, 1 - (best + 6) * 2e-4)
    assert not [each for each in caplog.records if each.name == "ampstep"]


@each_storage
@pytest.mark.parametrize("cause", ["save_only_model", "cannot be read"])
def test_a_best_model_without_masters_gets_no_low_bits(cause, storage, tmp_path, caplog):
    class Damaging(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            (tmp_path / "checkpoint-2" / "ampstep.pt").write_bytes(b"")

    arguments, options = best_after(2)
    options["callbacks"].append(Damaging())
    only = cause == "save_only_model"
    trainer = trainer_on(Line(), tmp_path, storage, options=options, max_steps=6, save_only_model=only, **arguments)
    trainer.train()
    assert_at(trainer, 1.0)
    assert "only the 16 bits" in caplog.text and cause in caplog.text


@each_storage
@pytest.mark.parametrize("writer", ["the stock Trainer", "a copied file"])
def test_the_file_of_an_earlier_run_is_noticed(writer, storage, tmp_path, caplog):
    """Both runs leave weights of exactly 1.0 in the folder, so the weights cannot tell them apart."""
    file = tmp_path / "checkpoint-2" / "ampstep.pt"
    trainer_on(Line(), tmp_path, storage, step={"hooks": [EMA(0.5)]}, max_steps=2, **SAVING).train()
    earlier = file.read_bytes()
    if writer == "the stock Trainer":
        build(transformers.Trainer, tmp_path, Line(), max_steps=2, **SLOWLY, **SAVING).train()
    else:
        trainer_on(Line(), tmp_path, storage, max_steps=2, **SAVING).train()
        file.write_bytes(earlier)
    trainer = trainer_on(Line(), tmp_path, storage, step={"hooks": [ema := EMA(0.5)]})
    trainer.train(resume_from_checkpoint=True)
    assert_at(trainer, 0.9994)
    assert average_of(ema) == average_after(3) and "so it is ignored" in caplog.text


@each_storage
def test_a_checkpoint_as_release_0_3_0_saved_it(storage, tmp_path):
    trainer_on(Line(), tmp_path, storage, max_steps=2, **SAVING).train()
    file, record = (tmp_path / "checkpoint-2" / name for name in ("ampstep.pt", "trainer_state.json"))
    state, trainers = torch.load(file), json.loads(record.read_text())
    del state["saved_with"]
    state["ampstep_save"] = trainers["stateful_callbacks"]["ampstep_save"] = "a mark"
    torch.save(state, file)
    record.write_text(json.dumps(trainers))
    (trainer := trainer_on(Line(), tmp_path, storage)).train(resume_from_checkpoint=True)
    assert_at(trainer, 0.999)


@each_storage
@pytest.mark.parametrize("looks", [False, True])
def test_a_just_in_time_checkpoint_that_is_asked_for_during_a_window(looks, storage, tmp_path):
    class Looking(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            pass

    options = {"callbacks": [Looking()] if looks else []}
    trainer = trainer_on(Line(), tmp_path, storage, options=options, enable_jit_checkpoint=True)
    manager = next(each.jit_manager for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager"))
    trainer.model.register_forward_pre_hook(
        lambda *_: setattr(manager, "is_checkpoint_requested", trainer.state.global_step == 2)
    )
    trainer.train()
    assert trainer.state.global_step == 3
    (trainer := trainer_on(Line(), tmp_path, storage)).train(resume_from_checkpoint=True)
    assert_at(trainer, 0.999)


def test_a_refused_second_call_leaves_the_masters(tmp_path):
    trainer = trainer_on(Line(), tmp_path)
    trainer.train()
    trainer.optimizer = torch.optim.LBFGS(trainer.model.parameters())
    with pytest.raises(ValueError, match="re-evaluates"):
        trainer.train()
    assert_at(trainer, 0.999)


def test_step_options_from_a_file(tmp_path):
    text = '{"precision": "bf16-master", "storage": "32/8", "loss_scale": 8, "max_grad_norm": 2, "hooks": []}'
    trainer = trainer_on(Line(), tmp_path, step=json.loads(text))
    trainer.train()
    assert_at(trainer, 1 - 1e-3 * 2 / math.sqrt(16))
    assert trainer.step.loss_scale == 8 and "state_bits=8" in repr(trainer.step)
    with pytest.raises(ValueError, match="24/8"):
        trainer_on(Line(), tmp_path, "24-8")
