"""A pause of the garbage collector always ends, and leaves the program's own settings alone."""

import gc
import os
import threading

import pytest

from raymesh._collector import collector_paused

OWN = 321, 11, 12


@pytest.fixture(autouse=True)
def own_settings():
    before = gc.get_threshold()
    gc.set_threshold(*OWN)
    yield
    gc.enable()
    gc.set_threshold(*before)


def collections_during(allocations):
    before = gc.get_stats()[0]["collections"]
    kept = [[] for _ in range(allocations)]
    del kept
    return gc.get_stats()[0]["collections"] - before


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_overlapping_pauses_last_until_the_last_one_ends(first_to_end):
    pauses = [collector_paused(), collector_paused()]
    for pause in pauses:
        pause.__enter__()
    pauses.pop(first_to_end).__exit__(None, None, None)
    assert collections_during(10_000) == 0
    pauses.pop().__exit__(None, None, None)
    assert gc.get_threshold() == OWN and collections_during(10_000) > 0


@pytest.mark.parametrize("threshold", [0, 5000])
@pytest.mark.parametrize("when", ["before", "during"])
def test_the_programs_own_settings_hold_afterwards(when, threshold):
    if when == "before":
        gc.set_threshold(threshold)
    with collector_paused():
        gc.disable()
        if when == "during":
            gc.set_threshold(threshold)
    assert gc.get_threshold() == (threshold, *OWN[1:]) and not gc.isenabled()


def test_a_threshold_that_the_program_saved_during_a_pause_doesnt_stay():
    with collector_paused():
        saved = gc.get_threshold()
    gc.set_threshold(*saved)
    with collector_paused():
        pass
    assert gc.get_threshold() == OWN


def test_a_child_forked_during_another_threads_pause_collects():
    paused, forked = threading.Event(), threading.Event()

    def pause():
        with collector_paused():
            paused.set()
            forked.wait()

    thread = threading.Thread(target=pause)
    thread.start()
    paused.wait()
    if not (child := os.fork()):
        os._exit(gc.get_threshold() != OWN)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
