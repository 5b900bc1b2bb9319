"""The audit's error. It stands alone so that systems without POSIX signals can import it."""


class ScriptError(RuntimeError):
    """The audited script failed, ran out of time, or never reached the audited step."""
