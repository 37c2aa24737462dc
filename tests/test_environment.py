"""Variables are set for a while without harm to a native thread that reads the environment."""

import ctypes
import itertools
import os
import subprocess

import pytest

from torchdist import environment
from torchdist.collectives.transports.base import settings_for_torch

MANY = {f"SETTING_{number}": "1" for number in range(200)}


def array():
    """Where a thread that has just entered getenv is reading."""
    start = ctypes.c_void_p.in_dll(ctypes.CDLL(None), "environ").value
    return ctypes.cast(start, ctypes.POINTER(ctypes.c_void_p))


def of_a_child():
    """C's environment, which a child inherits and `os.environ` only mirrors."""
    return sorted(subprocess.run(["env", "-0"], capture_output=True, check=True).stdout.split(b"\0"))


@pytest.mark.parametrize("setting", [environment.setting, settings_for_torch])
def test_the_array_that_a_thread_is_reading_stays_whole(setting, monkeypatch):
    monkeypatch.setenv("MAKES_THE_ARRAY_ONE_THAT_SETENV_OWNS", "1")
    held = array()
    entries = [*itertools.takewhile(bool, held), None]
    with setting(MANY):
        assert held[: len(entries)] == entries


def test_python_and_c_see_the_variables_and_then_what_was_there(monkeypatch):
    monkeypatch.setenv("CHOSEN", "the user's")
    before, pythons = of_a_child(), dict(os.environ)
    variables = {"CHOSEN": "ours", "NEW": "é=1"}
    assert environment.unchosen(variables) == {"NEW": "é=1"}
    with pytest.raises(KeyError), environment.setting(variables):
        assert dict(os.environ) == pythons | variables
        assert of_a_child() == sorted(
            [*(each for each in before if each != b"CHOSEN=the user's"), b"CHOSEN=ours", "NEW=é=1".encode()]
        )
        raise KeyError
    assert (of_a_child(), dict(os.environ)) == (before, pythons)


def test_a_variable_that_the_program_sets_meanwhile_is_kept(monkeypatch):
    with environment.setting({"OUTER": "1"}), environment.setting({"INNER": "1"}):
        monkeypatch.setenv("THE_PROGRAMS", "1")
    assert {b"THE_PROGRAMS=1", b"OUTER=1", b"INNER=1"} & set(of_a_child()) == {b"THE_PROGRAMS=1"}
