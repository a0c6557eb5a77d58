"""Each private name of Trainer and its Accelerator that the integration relies on."""

import pytest

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from ampstep import UnsupportedError
from ampstep.compat import trainer_internals
from ampstep.integrations.transformers import AmpStepMixin, AmpStepTrainer
from tests.integrations.trainer_runs import build, rows, trained

pytestmark = pytest.mark.cpu_only


def test_the_list_is_complete():
    own = {name for name in vars(AmpStepMixin) if name.startswith("_") and not name.startswith(("__", "_ampstep"))}
    assert own == set(trainer_internals.OVERRIDDEN)


def test_the_stock_trainer_calls_each_in_this_order(tmp_path):
    calls = []

    def recording(name):
        original = getattr(transformers.Trainer, name)
        return lambda *args, **kwargs: calls.append(name) or original(*args, **kwargs)

    watched = type("Watched", (transformers.Trainer,), {name: recording(name) for name in trainer_internals.OVERRIDDEN})
    trained(transformers.Trainer, tmp_path, save_strategy="steps", save_steps=1, eval_steps=1, max_steps=1)
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "options": {"eval_dataset": rows(2)}}
    trained(
        watched, tmp_path, save_strategy="steps", save_steps=1, max_steps=2, resume=tmp_path / "checkpoint-1", **best
    )
    assert calls == [
        "_load_from_checkpoint",
        "_inner_training_loop",
        "_prepare_for_training",
        "_load_optimizer_and_scheduler",
        "_clip_grad_norm",
        "_get_grad_norm",
        "_save_optimizer_and_scheduler",
        "_load_best_model",
    ]


def test_telling_of_a_skip(tmp_path):
    trainer = trained(transformers.Trainer, tmp_path, max_steps=1)
    for skipped in (True, False):
        trainer_internals.tell_of_skip(trainer.optimizer, skipped)
        assert trainer.accelerator.optimizer_step_was_skipped is skipped


@pytest.mark.parametrize("name", trainer_internals.OVERRIDDEN)
def test_a_release_without_one_is_refused(name, monkeypatch, tmp_path):
    monkeypatch.delattr(transformers.Trainer, name)
    with pytest.raises(UnsupportedError, match=f"has no {name}. ampstep supports transformers 5"):
        build(AmpStepTrainer, tmp_path)
