"""Marks that keep a quick case of a slow test in the plain run, and the rest for --thorough."""

import pytest


def slow(*values):
    """These values of a parameter run only with --thorough."""
    return [pytest.param(value, marks=pytest.mark.sweep) for value in values]


def quick_and_full(quick, full=1):
    """Run a sweep at every `quick`-th case, and with --thorough also at every `full`-th."""
    return pytest.mark.parametrize("stride", [quick, *slow(full)])
