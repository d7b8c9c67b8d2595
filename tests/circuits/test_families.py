"""Which edges are one mechanism, and that no target fills the list."""

import numpy as np
import pytest

from tempsae.circuits.families import Mechanism, echoes, numbered
from tempsae.graph.circuit_ranking import best_rows
from tempsae.graph.edge import Edge, Head
from tempsae.graph.keys import Nodes
from tempsae.graph.options import SelectionOptions
from tests.circuits.test_weighing import codes


def mechanism(raised, head=5, lags=(2, 40), echo=0.0, worth=1.0, verdict="pass"):
    tested = {"heads": [Head(3, head, "value", 0.9)], "verdict": verdict}
    edge = Edge("delayed", 0, 1, lags[0], 1, 1, lag_low=lags[0], lag_high=lags[1], worth=worth, **tested)
    return Mechanism(edge, dict.fromkeys(raised, 1.0), echo)


def test_a_head_that_copies_is_one_family_whatever_it_copies():
    copies = [mechanism([token], echo=0.9) for token in range(5)]
    assert numbered([mechanism([7], worth=3), *copies]) == [2, 1, 1, 1, 1, 1]


def test_another_head_other_lags_other_words_or_a_fail_make_another_family():
    others = [
        mechanism([1, 2], head=6),
        mechanism([1, 2], lags=(1, 1)),
        mechanism([3, 4]),
        mechanism([1, 2], verdict="fail"),
    ]
    assert numbered([mechanism([1, 2]), mechanism([1, 2, 3], lags=(2, 9)), *others]) == [1, 1, 2, 3, 4, 5]


class Text(list):
    n = 4

    def only(self, features):
        return [one.only(features) for one in self]


def text():
    """Features 0 and 1 fire on token 1, feature 2 on token 2, and feature 3 on any."""
    found = codes(np.zeros((1000, 4)), 100)
    found.tokens[:] = np.arange(1000) % 20
    z = codes(np.c_[found.tokens[:, None] == [1, 1, 2], np.ones(1000)], 100)
    z.tokens[:], z.mask[:] = found.tokens, True
    return Text([z])


def test_an_echo_is_of_the_tokens_that_the_source_fires_on():
    found = echoes(text(), [0, 0, 2, 2, 3], [{1: 3, 2: 1}, {1: 1, 99: 5}, {1: 1}, {}, {1: 1}])
    assert found == pytest.approx([(0.75 - 0.05) / 0.95, 1, 0, 0, 0], abs=0.01)


@pytest.mark.parametrize(
    ("rank", "target", "listed"),
    [("general", [], [0, 3]), ("raw", [], [0, 1, 2, 3]), ("general", ["2/0"], [0, 1, 2, 3])],
)
def test_a_target_is_listed_once_from_each_block(rank, target, listed):
    keys, score = np.array([(0, 3, 2, 9), (1, 3, 2, 8), (0, 3, 1, 1), (2, 3, 2, 9)]), np.array([4, 3, 2, 1])
    options = SelectionOptions(rank=rank, target=target)
    assert best_rows(Nodes({0: 2, 1: 1, 2: 1}), keys, score, True, options) == listed
