"""How a decode worker shares its cores with a prefill worker on the same host.

The system splits the cores evenly between the two. But a step reads nearly the same weights for
four replies as for sixteen, so while prompts queue up, small steps are cheap to put off.
"""

from collections.abc import Sequence

from daybreak_core.host.resources import cpu_limit
from daybreak_core.settings import Settings
from daybreak_engine.scheduler.request import Stage

LONGEST_PAUSE_SECONDS = 0.3
# Pausing pays only if more replies join soon, which they do not behind long prompts.
PATIENCE_SECONDS = 2.0


def competes_with_prefill(settings: Settings) -> bool:
    """Without a role, the launcher has started this worker beside the others."""
    cores = cpu_limit()
    threads = (settings.threads or cores) * (settings.prefill_workers + settings.decode)
    return settings.role is None and settings.prefill_workers > 0 and threads > cores


class Pacer:
    def __init__(self) -> None:
        self._running = 0
        self._patience = PATIENCE_SECONDS

    def pause_after(self, step_seconds: float, stages: Sequence[Stage]) -> float:
        """One prompt, however long, delays nobody."""
        queued = stages.count(Stage.NEW) + stages.count(Stage.LOADING) - 1
        running = stages.count(Stage.RUNNING)
        if running > self._running:
            self._patience = PATIENCE_SECONDS
        self._running = running
        if queued <= 0 or not running:
            return 0.0
        pause = min(LONGEST_PAUSE_SECONDS, self._patience, 2 * step_seconds * queued / running)
        self._patience -= pause
        return pause
