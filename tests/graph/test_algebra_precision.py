"""Arithmetic on nodes is traced once, and a model that was read in 32 bits must not leave its precision behind."""

import jax
import numpy as np
import pytest

from bayesdsl.graph.algebra import where
from bayesdsl.graph.evaluate import evaluate_on_host
from bayesdsl.graph.node import variable


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_work_in_32_bits_does_not_round_later_work():
    for in_64_bits, expected in ((False, np.float32(0.1)), (True, 0.1)):
        with jax.enable_x64(in_64_bits):
            chosen = where(variable("on", (), np.int8), 0.1, 0.3)
        assert float(evaluate_on_host([chosen], {"on": 1})[0]) == float(expected)
