"""Which errors a machine may be to blame for, rather than the task."""

from __future__ import annotations

_OF_THE_MACHINE = OSError, ImportError, MemoryError
_OF_A_GPU = "cuda", "cublas", "cudnn"  # their errors have no class in common
MAX_CAUSES = 8


def may_be_the_machines(error: BaseException | None) -> bool:
    """A library may have raised its own error from such a one."""
    for _ in range(MAX_CAUSES):
        if error is None:
            break
        if isinstance(error, _OF_THE_MACHINE):
            return True
        texts = [type(error).__name__, *(arg for arg in error.args if isinstance(arg, str))]
        if isinstance(error, RuntimeError) and any(
            word in text.lower() for word in _OF_A_GPU for text in texts
        ):
            return True
        error = error.__cause__
    return False
