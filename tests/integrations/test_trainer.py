"""`AmpStepTrainer` beside the stock Trainer."""

import math

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from ampstep import EMA, CheckpointError, Compact, LossScale, OptimizerStep, UnsupportedError
from ampstep.integrations.transformers import AmpStepMixin, AmpStepTrainer
from tests.integrations.trainer_runs import assert_as_stock, build, gpt2, logs, model_weights, rows, trained, with_lora
from tests.support import assert_same, weights

pytestmark = pytest.mark.cpu_only
Trainer = transformers.Trainer

ARGUMENTS = {
    "defaults": {},
    "no accumulation": {"gradient_accumulation_steps": 1, "num_train_epochs": 1},
    "no clipping": {"max_grad_norm": 0},
    "sgd and a cosine": {"optim": "sgd", "lr_scheduler_type": "cosine"},
    "adafactor": {"optim": "adafactor", "max_steps": 3},
    "checkpointing": {"gradient_checkpointing": True},
    "label smoothing": {"label_smoothing_factor": 0.1},
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_in_fp32_it_equals_the_stock_trainer(name, tmp_path):
    def run(kind):
        model = gpt2()
        # The keys' bias has only rounding for a gradient, which Adafactor would scale up to a full step.
        model.transformer.h[0].attn.c_attn.bias.requires_grad_(name != "adafactor")
        return trained(kind, tmp_path, model, **ARGUMENTS[name])

    ours = run(AmpStepTrainer)
    assert_as_stock(ours, run(Trainer))
    assert isinstance(ours.step, OptimizerStep) and ours.step.updates == ours.state.global_step
    assert (ours.step.engine == "torch") == (name == "adafactor")


def test_a_loss_that_is_not_weighted_by_tokens(tmp_path):
    def run(kind):
        trainer = build(kind, tmp_path)
        trainer.model_accepts_loss_kwargs = False
        trainer.train()
        return trainer

    assert_as_stock(run(AmpStepTrainer), run(Trainer))


def test_peft(tmp_path):
    pytest.importorskip("peft")
    assert_as_stock(*(trained(kind, tmp_path, with_lora(gpt2())) for kind in (AmpStepTrainer, Trainer)))


def test_the_mixin_serves_a_subclass(tmp_path):
    class Ours(AmpStepMixin, transformers.Seq2SeqTrainer):
        pass

    def run(kind):
        torch.manual_seed(0)
        sizes = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
        return trained(kind, tmp_path, model, arguments_class=transformers.Seq2SeqTrainingArguments, max_steps=4)

    assert_as_stock(run(Ours), run(transformers.Seq2SeqTrainer))
    with pytest.raises(TypeError, match="must come before"):
        type("Backwards", (Trainer, AmpStepMixin), {})


@pytest.mark.parametrize("flag", [{}, {"bf16": True}], ids=str)
def test_a_bf16_model_gets_masters_and_keeps_its_small_updates(flag, tmp_path):
    options = {"learning_rate": 2e-5, "adam_epsilon": 1e-8, "weight_decay": 0}
    exact = trained(Trainer, tmp_path, **options).model.transformer.ln_f.weight - 1
    stock, ours = (
        trained(kind, tmp_path, gpt2(torch.bfloat16), **options, **flag) for kind in (Trainer, AmpStepTrainer)
    )
    moved = dict(ours.step.named_parameters())["transformer.ln_f.weight"] - 1
    assert ours.step.precision == "bf16-master" and (stock.model.transformer.ln_f.weight == 1).all()
    assert (moved - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_fp16_and_bf16_mean_autocast(precision, tmp_path):
    model, seen = gpt2(), set()
    model.lm_head.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    ours = trained(AmpStepTrainer, tmp_path, model, **{precision: True}, options={"step_options": {"loss_scale": 8.0}})
    assert seen == {torch.float16 if precision == "fp16" else torch.bfloat16} and ours.step.precision == precision
    assert_as_stock(ours, trained(Trainer, tmp_path), tolerance=0.06)


def test_a_skip_is_logged_and_the_schedule_waits(tmp_path):
    options = {"step_options": {"loss_scale": LossScale(64.0)}}
    trainer = build(AmpStepTrainer, tmp_path, fp16=True, max_steps=4, options=options)
    trainer.model.lm_head.weight.register_hook(lambda g: g * math.inf if trainer.state.global_step == 1 else g)
    trainer.train()
    found = logs(trainer, "skips", "loss_scale", "learning_rate")
    assert found == [[0, 64, 0], [1, 32, 0.005], [1, 32, 0.005], [1, 32, 0.01]]
    assert not math.isfinite(logs(trainer, "grad_norm")[1][0]) and trainer.step.updates == 3


class Recorder(transformers.TrainerCallback):
    """Each event, with a weight and, before the update, the norm of the gradient."""

    def __init__(self):
        self.events, self.numbers = [], []

    def note(self, name, args, state, control, model, **_):
        self.events.append((name, state.global_step))
        self.numbers.append(model.lm_head.weight[3, 0].item())
        if name == "on_pre_optimizer_step":
            self.numbers.append(torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item())


for event in (name for name in vars(transformers.TrainerCallback) if name.startswith("on_")):
    setattr(Recorder, event, lambda self, *args, name=event, **kwargs: self.note(name, *args, **kwargs))


@pytest.mark.parametrize("max_grad_norm", [0, 0.1])
def test_callbacks_fire_as_before(max_grad_norm, tmp_path):
    ours, stock = Recorder(), Recorder()
    trainers = [
        trained(kind, tmp_path, max_grad_norm=max_grad_norm, max_steps=5, options={"callbacks": [recorder]})
        for kind, recorder in ((AmpStepTrainer, ours), (Trainer, stock))
    ]
    assert ours.events == stock.events and ("on_pre_optimizer_step", 4) in ours.events
    assert ours.numbers == pytest.approx(stock.numbers, rel=2e-5, abs=1e-6)
    assert_as_stock(*trainers)


def test_a_schedule_free_optimizer_evaluates_on_the_masters(tmp_path):
    pytest.importorskip("schedulefree")
    options = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant", "warmup_steps": 0, "max_steps": 4}
    evaluating = {"eval_strategy": "steps", "eval_steps": 2, "options": {"eval_dataset": rows(2)}}
    ours = trained(AmpStepTrainer, tmp_path, gpt2(torch.bfloat16), **options, **evaluating)
    assert ours.optimizer.param_groups[0]["k"] == 4
    master = weights(ours.step)[0]
    assert (master != master.bfloat16()).float().mean() > 0.9  # Written in bf16, it would have lost its low bits.


MODELS = {
    "fp32": (gpt2, {}),
    "fp16": (gpt2, {"fp16": True}),
    "bf16 weights": (lambda: gpt2(torch.bfloat16), {}),
    "fp16 weights": (lambda: gpt2(torch.float16), {}),
    "lora in bf16": (lambda: with_lora(gpt2()).bfloat16(), {}),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("stop", [3, 4])
def test_resume_is_exact(name, stop, tmp_path):
    make, arguments = MODELS[name]

    def run(**more):
        ema = EMA(0.5)
        trainer = trained(
            AmpStepTrainer, tmp_path, make(), options={"step_options": {"hooks": [ema]}}, **arguments, **more
        )
        state = trainer.step.state_dict()
        return state, model_weights(trainer), logs(trainer, "grad_norm", "learning_rate", "skips", "loss_scale")

    straight = run(save_strategy="steps", save_steps=stop)
    assert_same(run(resume=tmp_path / f"checkpoint-{stop}"), straight)
    assert "optimizer_state" not in torch.load(tmp_path / f"checkpoint-{stop}" / "ampstep.pt")


@pytest.mark.parametrize("bits", [(32, 16), (24, 8)], ids=str)
@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["whole", "lora"])
def test_compact_storage_follows_the_default_and_resumes_exactly(bits, adapt, tmp_path):
    def run(storage, **more):
        options = {"step_options": {"storage": storage}}
        return trained(AmpStepTrainer, tmp_path, adapt(gpt2(torch.bfloat16)), options=options, **more)

    straight = run(Compact(*bits), save_strategy="steps", save_steps=3)
    resumed = run(Compact(*bits), resume=tmp_path / "checkpoint-3")
    assert_same(*([each.optimizer.state_dict(), model_weights(each)] for each in (resumed, straight)))
    assert_as_stock(straight, run(None), tolerance=0.1)
    assert straight.step.state_dict()["version"] == 3


@pytest.mark.parametrize(("first", "second"), [(Trainer, AmpStepTrainer), (AmpStepTrainer, Trainer)])
def test_checkpoints_move_to_and_from_the_stock_trainer(first, second, tmp_path):
    straight = trained(first, tmp_path, save_strategy="steps", save_steps=3)
    assert_as_stock(trained(second, tmp_path, resume=tmp_path / "checkpoint-3"), straight)


def test_the_stock_trainers_checkpoint_of_a_bf16_model(tmp_path):
    stock = trained(Trainer, tmp_path, gpt2(torch.bfloat16), save_strategy="steps", save_steps=3)
    ours = trained(AmpStepTrainer, tmp_path, gpt2(torch.bfloat16), resume=tmp_path / "checkpoint-3")
    assert_as_stock(ours, stock, tolerance=0.2)  # bf16 has steps of 0.008 near 1, and plain bf16 loses two of them.
    assert {(each["exp_avg"].dtype, each["step"].item()) for each in ours.optimizer.state.values()} == {
        (torch.float32, 8)
    }


@pytest.mark.parametrize("damage", ["empty", "cut short", "text", "another object", "a field missing"])
def test_a_damaged_file_is_named(damage, tmp_path):
    trained(AmpStepTrainer, tmp_path, save_strategy="steps", save_steps=1, max_steps=1)
    path = tmp_path / "checkpoint-1" / "ampstep.pt"
    if damage in ("another object", "a field missing"):
        torch.save([1] if damage == "another object" else {"version": 1}, path)
    else:
        path.write_bytes({"empty": b"", "cut short": path.read_bytes()[:500], "text": b"version 1"}[damage])
    with pytest.raises(CheckpointError, match="ampstep.pt cannot be read|damaged or incomplete"):
        trained(AmpStepTrainer, tmp_path, resume=path.parent)


def test_training_twice_leaves_the_trainer_as_it_was(tmp_path):
    def run(kind):
        trainer = trained(kind, tmp_path, max_steps=2)
        trainer.train()
        return trainer

    ours = run(AmpStepTrainer)
    assert_as_stock(ours, run(Trainer))
    assert "backward" not in vars(ours.accelerator) and "on_pre_optimizer_step" not in vars(ours.callback_handler)


@pytest.mark.parametrize("calls", [0, 2])
def test_a_training_step_with_another_number_of_backward_passes_is_refused(calls, tmp_path):
    class Odd(AmpStepTrainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            for _ in range(calls):
                self.accelerator.backward(model(**inputs).loss)
            return torch.zeros(())

    trainer = build(Odd, tmp_path)
    with pytest.raises(UnsupportedError, match="exactly once"):
        trainer.train()
    assert_same(model_weights(trainer), [each.detach() for each in gpt2().parameters()])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"accumulation_steps": 2}, ValueError, "gradient_accumulation_steps"),
        ({"scheduler": print}, ValueError, "lr_scheduler_type"),
        ({"max_norm": 1}, TypeError, "no option 'max_norm'.*max_grad_norm"),
        ("bf16", TypeError, "must be a dict"),
    ],
)
def test_bad_step_options(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        build(AmpStepTrainer, tmp_path, options={"step_options": options})


@pytest.mark.parametrize(
    ("name", "attributes"),
    [("DeepSpeed", {"deepspeed": "zero2.json"}), ("FSDP1", {"fsdp_plugin_args": {"fsdp_version": 1}})],
)
def test_what_cannot_work_is_refused_by_name(name, attributes, tmp_path):
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    vars(arguments).update(attributes)  # Their constructor would need deepspeed, or a GPU.
    with pytest.raises(UnsupportedError, match=f"{name} cannot work"):
        AmpStepTrainer(gpt2(), arguments)
