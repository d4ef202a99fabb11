"""Internal: scheduler, pages, runner and models. No network."""

import os

from daybreak_core.host.resources import configure_thread_pools

configure_thread_pools()  # Rank processes start here, before torch loads.
# An installed torch_npu would load with torch, and without CANN end the process before anyone could explain.
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
