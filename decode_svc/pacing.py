"""How a decode worker shares its cores with a prefill worker on the same host.

The system splits the cores evenly between the two. But a step reads nearly the same weights for
four replies as for sixteen, so while prompts queue up, small steps are cheap to put off.
"""

from collections.abc import Sequence

from engine.sequence import Stage

LONGEST_PAUSE_SECONDS = 0.3


def pause_after(step_seconds: float, stages: Sequence[Stage]) -> float:
    """One prompt, however long, delays nobody."""
    queued = stages.count(Stage.NEW) + stages.count(Stage.LOADING) - 1
    running = stages.count(Stage.RUNNING)
    return min(LONGEST_PAUSE_SECONDS, 2 * step_seconds * queued / running) if queued > 0 and running else 0.0
