import pytest

from families.config import Config
from families.rope import apply_overrides, read_rope

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512}
NEWER = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


@pytest.mark.parametrize("override", [{}, {"rope_scaling": YARN}, {"rope_theta": 5e5}])
def test_an_override_means_the_same_on_either_form_of_config(override):
    older, newer = (
        read_rope(Config(apply_overrides(form | {"max_position_embeddings": 512}, override)), 64)
        for form in ({"rope_theta": 1e6}, NEWER)
    )
    assert older == newer
