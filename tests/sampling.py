"""The short run's share of a test's parameter matrix."""

import zlib
from collections import defaultdict


def sample(items, is_brief):
    """For each test function, a few cases that between them have every value of every parameter.

    Ties are broken by a hash of the case's name. So the choice never changes between runs, and different tests get
    different combinations. Cases that will be skipped cover nothing, and are kept to be reported.
    With `is_brief`, a test on real ranks need not have every `mode`, since each of its cases takes several processes.
    """
    kept, matrices = set(), defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("every_case") and not _will_be_skipped(item):
            matrices[item.parent.nodeid, item.originalname].append(item)
        else:
            kept.add(item)
    for cases in matrices.values():
        cases.sort(key=lambda case: zlib.crc32(case.name.encode()))
        values = {case: {(name, _identity(value)) for name, value in case.callspec.params.items()} for case in cases}
        missing = set().union(*values.values())
        if is_brief and cases[0].get_closest_marker("ranks"):
            missing = {each for each in missing if each[0] != "mode"} or values[cases[0]].copy()
        while missing:
            best = max(cases, key=lambda case: len(values[case] & missing))
            kept.add(best)
            missing -= values[best]
    return kept


def _identity(value):
    return repr(value) if isinstance(value, str | int | float | None) else id(value)


def _will_be_skipped(item):
    return bool(item.get_closest_marker("skip")) or any(mark.args[0] for mark in item.iter_markers("skipif"))
