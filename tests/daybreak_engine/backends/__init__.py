import pytest

# These hold tests that both accelerators inherit.
pytest.register_assert_rewrite(f"{__name__}.host_waits", f"{__name__}.device_sampling")
