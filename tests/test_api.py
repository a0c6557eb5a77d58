"""The public interface is kept for good. A line of public_api.txt may gain optional arguments, and none may go."""

import dataclasses
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import ampstep

HERE = Path(__file__).parent


def signature(function):
    full = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for name, p in full.parameters.items() if name != "self"]
    return str(full.replace(parameters=parameters, return_annotation=full.empty))


def members(kind):
    return {name: member for name, member in vars(kind).items() if not name.startswith("_") or name == "__call__"}


NAMES = sorted(set(ampstep.__all__) - {"optim"})


def interface():
    for name in NAMES:
        value = getattr(ampstep, name)
        if not isinstance(value, type):
            yield f"{name}{signature(value)}"
            continue
        bases = [
            base.__name__ for base in value.__bases__ if base.__name__ in ampstep.__all__ or issubclass(base, Exception)
        ]
        arguments = signature(value.__init__) if "__init__" in vars(value) else ""
        yield f"{name}{arguments}" + (f" extends {', '.join(bases)}" if bases else "")
        fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
        for attribute, member in sorted((dict.fromkeys(fields) | members(value)).items()):
            writable = " is writable" if isinstance(member, property) and member.fset else ""
            yield f"{name}.{attribute}{signature(member) if inspect.isfunction(member) else writable}"


def test_names_and_signatures_are_as_released():
    assert list(interface()) == (HERE / "public_api.txt").read_text().splitlines()


@pytest.mark.parametrize("name", NAMES)
def test_every_public_name_has_a_docstring(name):
    value = getattr(ampstep, name)
    assert value.__doc__ and not value.__doc__.startswith(f"{name}(")
    for attribute, member in members(value).items() if isinstance(value, type) else ():
        if inspect.isfunction(member) or isinstance(member, property):
            assert inspect.getdoc(getattr(value, attribute)), attribute


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("framework", "released"),
    [
        ("transformers", dict.fromkeys(("AmpStepMixin", "AmpStepTrainer"), "(*args, step_options=None, **kwargs)")),
        (
            "lightning",
            {
                "AmpStepPrecision": "(precision='auto', *, keep_fp32=None, **step_options)",
                "StreamingCheckpointIO": "(*args, **kwargs)",
            },
        ),
        ("accelerate", {"prepare_step": "(accelerator, optimizer, model=None, **step_options)"}),
    ],
)
def test_the_integrations_are_as_released(framework, released):
    pytest.importorskip(framework)
    module = importlib.import_module(f"ampstep.integrations.{framework}")
    found = {name: getattr(module, name) for name in module.__all__}
    assert {
        name: signature(each.__init__ if isinstance(each, type) else each) for name, each in found.items()
    } == released
    assert all(each.__doc__ for each in found.values())
    assert all(each.step.__doc__ for name, each in found.items() if name.startswith("AmpStep"))


@pytest.mark.cpu_only
@pytest.mark.full
def test_a_users_loop_passes_strict_mypy():
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--strict", str(HERE / "typed_loop.py")]
    checked = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_that_loop_runs():
    from tests.typed_loop import train

    losses = train()
    assert losses[-1] < losses[0]
