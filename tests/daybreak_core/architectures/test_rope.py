"""Checks that RoPE settings mean the same in the `rope_scaling` and `rope_parameters` forms of a config."""

import pytest

from daybreak_core.architectures.config import Config
from daybreak_core.architectures.rope import apply_overrides, read_rope
from daybreak_core.errors import SetupError

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512}
NEWER = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


@pytest.mark.parametrize("override", [{}, {"rope_scaling": YARN}, {"rope_theta": 5e5}])
def test_an_override_means_the_same_on_either_form_of_config(override):
    older, newer = (
        read_rope(Config(apply_overrides(form | {"max_position_embeddings": 512}, override)), 64)
        for form in ({"rope_theta": 1e6}, NEWER)
    )
    assert older == newer


@pytest.mark.parametrize("remedy", [{"rope_scaling": {"rope_theta": 1e6}}, {"rope_scaling": YARN}])
def test_a_stored_rope_scaling_may_not_hide_the_only_theta(remedy):
    stored = NEWER | {"rope_scaling": YARN}
    with pytest.raises(
        SetupError, match=r"`rope_parameters.rope_theta`.*Copy `rope_theta` into `rope_scaling`"
    ):
        read_rope(Config(stored), 64)
    expected = read_rope(Config({"rope_theta": 1e6, "rope_scaling": YARN}), 64)
    assert read_rope(Config(apply_overrides(stored, remedy)), 64) == expected
