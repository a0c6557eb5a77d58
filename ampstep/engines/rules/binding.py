"""Compiles a rule's plain functions for an engine, behind signatures that are the same for every rule."""

import inspect
import linecache
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ampstep.engines.rules.base import MAX_COEFFICIENTS, MAX_OPTIONS, MAX_STATE, Formula, Rule
from ampstep.tensors.elementwise import with_globals

_OPTIONS = [f"option{index}" for index in range(MAX_OPTIONS)]
_STATE = [f"state{index}" for index in range(MAX_STATE)]
_COEFFICIENTS = [f"coefficient{index}" for index in range(MAX_COEFFICIENTS)]


@dataclass(frozen=True)
class Compiler:
    """An engine's way to compile a function, and its own versions of the operations in `base.py`."""

    jit: Callable[[Any], Any]
    operations: Mapping[str, Any]

    def coefficients(self, rule: Rule) -> Any:
        """Compiles the rule's `coefficients` as `(step, *MAX_OPTIONS) -> MAX_COEFFICIENTS`."""
        options, used = _OPTIONS[: rule.option_count], _coefficients_of(rule)
        name, padded = f"{rule.name}_coefficients", used + ["step"] * (MAX_COEFFICIENTS - len(used))
        return self._adapted(name, rule.coefficients, ["step", *_OPTIONS], _call(used, ["step", *options]), padded)

    def update(self, formula: Formula) -> Any:
        """Compiles the rule's `update` as `(weight, grad, *MAX_STATE, *MAX_COEFFICIENTS) -> (weight, *MAX_STATE)`.

        The formula's switches become constants.
        """
        rule, state = formula.rule, _STATE[: len(formula.rule.state)]
        arguments = ["weight", "grad", *state, *_coefficients_of(rule), *map(str, formula.switches)]
        parameters, call = ["weight", "grad", *_STATE, *_COEFFICIENTS], _call(["weight", *state], arguments)
        return self._adapted(formula.name, rule.update, parameters, call, ["weight", *_STATE])

    def _adapted(self, name: str, function: Any, parameters: list[str], call: str, results: list[str]) -> Any:
        """Wraps a `call` of `function` in a signature, as text: triton reads source, and older ones have no `*args`."""
        # The compilers' caches go by name, and do not notice every change to a function that a kernel calls.
        name = f"{name}_{source_stamp([inspect.getfile(function), __file__])}"
        source = f"def {name}({', '.join(parameters)}):\n    {call}\n    return {', '.join(results)}\n"
        path = f"<ampstep {name}>"
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
        names = {**self.operations, "__name__": __name__, "rule": self.jit(with_globals(function, self.operations))}
        exec(compile(source, path, "exec"), names)
        return self.jit(names[name])


def _call(results: list[str], arguments: list[str]) -> str:
    return f"{', '.join(results)}, = rule({', '.join(arguments)})"


def source_stamp(paths: Iterable[str]) -> str:
    files = [file for file in map(Path, paths) if file.is_file()]
    return f"{zlib.crc32(b''.join(file.read_bytes() for file in files)):x}"


def _coefficients_of(rule: Rule) -> list[str]:
    return _COEFFICIENTS[: rule.update.__code__.co_argcount - 2 - len(rule.state) - len(rule.switches)]
