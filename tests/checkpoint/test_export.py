"""`fp32_state_dict`, beside what the model holds inside `step.fp32_weights()`."""

import copy

import pytest
import torch
from torch import nn

from ampstep import CheckpointError, Compact, OptimizerStep, cast_model, fp32_state_dict
from ampstep.checkpoint.outline import seal
from tests.checkpoint import fixture_run as fixture
from tests.compact.support import FORMATS, name_of
from tests.support import assert_same, gradient, through_a_file, weight_dtype

each_storage = pytest.mark.parametrize("bits", [None, (24, 8)], ids=name_of)


class Net(nn.Module):
    """`head` is tied to `embed`, `frozen` is not trained, and `module` is a real child."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.embed, self.module, self.norm = nn.Embedding(5, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.frozen, self.head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 5, bias=False)
        self.head.weight, self.scalar = self.embed.weight, nn.Parameter(torch.ones(()))
        self.register_buffer("table", torch.randn(3))


class Run:
    def __init__(self, bits=None, mode="bf16-master", wrap=lambda net: net, outsiders=()):
        torch.manual_seed(0)
        self.model = wrap(cast_model(Net(), weight_dtype(mode), keep_low_bits=False))
        self.trained = [*(p for p in self.model.parameters() if p.requires_grad), *outsiders]
        optimizer = torch.optim.AdamW([*self.model.parameters(), *outsiders], lr=0.05)
        storage = bits and Compact(*bits)
        self.step = OptimizerStep(optimizer, self.model, precision=mode, loss_scale=1.0, storage=storage)
        self.train()

    def train(self):
        for _ in range(2):
            self.step(sum(gradient(p, torch.randn(p.shape)) for p in self.trained))
        return self

    def states(self, version=3):
        model, step = through_a_file([self.model.state_dict(), self.step.state_dict()])
        run = step["run"][1]
        if version < 3:
            del run["tied"]
            run["parameters"] = [{k: v for k, v in each.items() if "checksum" not in k} for each in run["parameters"]]
        return model, step | {"version": version, "run": seal(run, "run", None)}

    def expected(self):
        with self.step.fp32_weights():
            state = self.model.state_dict()
            return {key: each.float().clone() if each.is_floating_point() else each for key, each in state.items()}


def assert_exact(found, expected):
    assert list(found) == list(expected)
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("bits", [None, *FORMATS], ids=name_of)
def test_it_gives_the_masters_and_changes_nothing(mode, bits):
    run = Run(bits, mode)
    states = [run.model.state_dict(), run.step.state_dict()]
    before = copy.deepcopy(states)
    found = fp32_state_dict(*states)
    assert_exact(found, run.expected())
    assert found._metadata == states[0]._metadata
    Net().load_state_dict(found)
    if mode.endswith("master"):
        found["weight"].zero_()
    assert_same(states, before)


@pytest.mark.parametrize(
    ("version", "mode", "bits"),
    [*((2, *each) for each in fixture.COMPACT), *((3, *each) for each in fixture.VERSION_3)],
)
def test_compact_fixtures_give_their_recorded_masters(version, mode, bits):
    saved = torch.load(fixture.path_of(version, mode, bits), weights_only=True)
    assert_exact(fp32_state_dict(saved["model"], saved["step"]), saved["masters"])


def test_version_1_gives_its_masters(mode):
    saved = torch.load(fixture.path_of(1, mode, None), weights_only=True)
    assert_exact(fp32_state_dict(saved["model"], saved["step"]), saved["model"] | saved["step"].get("masters", {}))


@each_storage
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.", "_forward_module._orig_mod.module.", "_checkpoint_wrapped_module."]
)
def test_the_keys_may_have_a_wrappers_prefix(prefix, version, bits):
    run = Run(bits)
    model, step = run.states(version)
    found = fp32_state_dict({prefix + key: each for key, each in model.items()}, step)
    assert_exact(found, {prefix + key: each for key, each in run.expected().items()})


@each_storage
@pytest.mark.parametrize("is_bare", [False, True])
def test_a_step_of_data_parallel_serves_both_kinds_of_keys(is_bare, bits):
    run = Run(bits, wrap=nn.DataParallel)
    model, step = run.states(version=2)
    model, expected = ({key[7 * is_bare :]: x for key, x in each.items()} for each in (model, run.expected()))
    assert_exact(fp32_state_dict(model, step), expected)


@each_storage
def test_renamed_weights_are_found_by_their_values(bits):
    run = Run(bits)
    model, step = run.states()
    model, expected = ({key.replace("module", "x"): x for key, x in each.items()} for each in (model, run.expected()))
    assert_exact(fp32_state_dict(model, step), expected)


@pytest.mark.parametrize(("version", "bits"), [(1, None), (3, None), (3, (24, 8))], ids=str)
@pytest.mark.parametrize("dropped", [None, "embed.weight", "head.weight"])
def test_tied_weights_that_were_copied_apart_or_dropped(dropped, version, bits):
    run = Run(bits)
    model, step = run.states(version)
    found = fp32_state_dict({key: each.clone() for key, each in model.items() if key != dropped}, step)
    assert_exact(found, {key: each for key, each in run.expected().items() if key != dropped})


@each_storage
def test_frozen_weights_may_be_missing(bits):
    run = Run(bits)
    model, step = run.states()
    model, expected = ({key: x for key, x in each.items() if "frozen" not in key} for each in (model, run.expected()))
    assert_exact(fp32_state_dict(model, step), expected)


@each_storage
def test_a_frozen_copy_of_a_trained_weight_gets_no_low_bits(bits):
    run = Run(bits)
    run.model.frozen.load_state_dict(run.model.module.state_dict())
    assert_exact(fp32_state_dict(*run.states()), run.expected())


@each_storage
def test_either_state_may_be_saved_inside_fp32_weights(bits):
    run = Run(bits)
    with run.step.fp32_weights():
        run.model.weight.data[0] = 1 + 2**-8  # The storages round this tie in different ways.
    (model, step), expected = run.states(), run.expected()
    with run.step.fp32_weights():
        inside = run.step.state_dict()
    for states in ((model, inside), (expected, step), (expected, inside)):
        assert_exact(fp32_state_dict(*states), expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@each_storage
def test_a_converted_distributed_checkpoint(bits, tmp_path):
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    run = Run(bits)
    model, step = run.states()
    step["masters"] = {name: each.float() for name, each in step["masters"].items()}
    dcp.save({"model": model, "step": step}, checkpoint_id=tmp_path / "folder")
    dcp_to_torch_save(tmp_path / "folder", tmp_path / "file.pt")
    saved = torch.load(tmp_path / "file.pt", weights_only=True)
    assert_exact(fp32_state_dict(saved["model"], saved["step"]), {key: run.expected()[key] for key in saved["model"]})


def test_a_parameter_outside_the_model_is_left_out():
    run = Run(outsiders=[nn.Parameter(torch.ones(7, dtype=torch.bfloat16))])
    assert_exact(fp32_state_dict(*run.states()), run.expected())


@pytest.mark.parametrize(("version", "bits"), [(1, None), (3, None), (3, (24, 8)), (3, (16, 16))], ids=str)
def test_the_weights_of_a_later_update_are_refused(version, bits):
    run = Run(bits)
    _, step = run.states(version)
    with pytest.raises(CheckpointError, match=r"other values for weight, .*same save"):
        fp32_state_dict(run.train().model.state_dict(), step)


@pytest.mark.parametrize("version", [1, 3])
def test_an_edited_element_wins_only_before_version_3(version):
    run = Run()
    (model, step), expected = run.states(version), run.expected()
    model["module.bias"][0] = expected["module.bias"][0] = 8.0
    if version == 1:
        return assert_exact(fp32_state_dict(model, step), expected)
    with pytest.raises(CheckpointError, match=r"other values for module\.bias than"):
        fp32_state_dict(model, step)


def test_bad_arguments_name_their_cause():
    run = Run()
    model, step = run.states()
    unnamed = OptimizerStep(torch.optim.SGD(Net().bfloat16().parameters())).state_dict()
    for error, message, arguments in [
        (TypeError, "The order is", (step, model)),
        (TypeError, "got Net and OptimizerStep", (run.model, run.step)),
        (TypeError, "has no tensors, but model, step", ({"model": model, "step": step}, step)),
        (CheckpointError, "given no model", (model, unnamed)),
        (CheckpointError, "an optimizer's state", (model, {"state": {}, "param_groups": []})),
        (CheckpointError, "Upgrade", (model, step | {"version": 99})),
        (CheckpointError, r"masters\.weight is missing", (model, step | {"masters": {}})),
        (CheckpointError, "masters for weight, and", ({k: v for k, v in model.items() if k != "weight"}, step)),
        (CheckpointError, "values for head", (model | {"head.weight": model["head.weight"] + 1}, step)),
        (CheckpointError, r"shape \(4, 4\) in it", (model | {"weight": model["weight"][1:]}, step)),
    ]:
        with pytest.raises(error, match=message):
            fp32_state_dict(*arguments)
