"""Every rule, with its switches in every position."""

from itertools import product

from ampstep.engines.rules import RULES
from ampstep.engines.rules.base import Formula

FORMULAS = [Formula(rule, on) for rule in RULES for on in product((False, True), repeat=len(rule.switches))]


def optimizer_for(formula, parameters, **options):
    switches = {name: 0.5 if name == "momentum" else True for name, on in _switches(formula) if on}
    return formula.rule.optimizers[0](parameters, **switches, **options)


def _switches(formula):
    return zip(formula.rule.switches, formula.switches, strict=True)
