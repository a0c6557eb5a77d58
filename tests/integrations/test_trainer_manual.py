"""The code of docs/trainer.md."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from ampstep.integrations.transformers import AmpStepTrainer
from tests.integrations.manual import run_section
from tests.integrations.sharded_runs import llama
from tests.integrations.trainer_runs import exact_weights, gpt2, rows
from tests.support import assert_same

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(title, **given):
    """Gives a section the names that the first example has set."""
    arguments = transformers.TrainingArguments("run", learning_rate=2e-5, max_steps=3)
    first = {"AmpStepTrainer": AmpStepTrainer, "TrainingArguments": transformers.TrainingArguments}
    first |= {"arguments": arguments, "language_model": gpt2(), "dataset": rows()}
    return run_section("trainer.md", title, **first | given)


def has_low_bits(weight):
    return (weight != weight.bfloat16()).float().mean() > 0.5


def test_the_first_example_trains():
    step = run_section("trainer.md", language_model=gpt2(), dataset=rows())["step"]
    assert step.updates > 0 and step.updates + step.skips == 3 and step.engine != "torch"


def test_options_from_a_config_file():
    step = run("Options from a config file")["trainer"].step
    assert step.updates == 3 and "master_bits=24, state_bits=8" in repr(step)


def test_training_in_phases():
    trainer = run("Training in phases", second_dataset=rows(10))["trainer"]
    assert has_low_bits(exact_weights(trainer)["transformer.wte.weight"])


def test_the_best_model_and_both_exports():
    trainer = run("load_best_model_at_end", held_out=rows(2))["trainer"]
    run("Exporting full-precision weights with save_pretrained", trainer=trainer)
    for folder in ("exported", "exported-later"):
        found = dict(transformers.AutoModelForCausalLM.from_pretrained(folder).named_parameters())
        assert_same(found, exact_weights(trainer))
    assert has_low_bits(found["transformer.wte.weight"])


def test_merging_an_adapter():
    pytest.importorskip("peft")
    llama(torch.bfloat16).save_pretrained("base")
    names = run("PEFT and merge_and_unload", model_name="base")
    exact, layer = exact_weights(names["trainer"]), "base_model.model.model.layers.0.self_attn.v_proj"
    parts = "base_layer", "lora_A.default", "lora_B.default"
    base, a, b = (exact[f"{layer}.{part}.weight"].double() for part in parts)
    moved = names["merged"].model.layers[0].self_attn.v_proj.weight - base
    assert has_low_bits(b) and (moved - b @ a).norm() < 0.01 * (b @ a).norm()


@pytest.mark.full
def test_trl(monkeypatch):
    pytest.importorskip("trl")
    from tests.integrations import trl_runs

    trl_runs.keep_offline(monkeypatch)
    columns = {"texts": ["text"], "preferences": ["prompt", "chosen", "rejected"], "prompts": ["prompt"]}
    data = {name: trl_runs.dataset_of(*each) for name, each in columns.items()}
    title = "TRL: SFTTrainer, DPOTrainer and GRPOTrainer"
    names = run(title, model_name=trl_runs.model_folder("base"), reward=trl_runs.reward, **data)
    for trainer in (names[each] for each in ("sft", "dpo", "grpo")):
        assert (trainer.step.precision, trainer.step.updates) == ("bf16-master", 2)
        assert has_low_bits(exact_weights(trainer)["model.embed_tokens.weight"])
