"""What the audit's isolation wraps: chiefly the functions by which PyTorch opens files in C++."""

from funcgrad.pytorch.registry import TorchName

_PURPOSE = "keeping an audited script's files private"

NEW_OPTIMIZER = TorchName("torch.optim.Optimizer.__init__", needed_for=_PURPOSE)
OPENERS = (
    (TorchName("torch.save", needed_for=_PURPOSE), 1, "f", "w"),
    # A `torch.save` that was bound before the audit, as in a partial, still calls this.
    (TorchName("torch.serialization._open_zipfile_writer", needed_for=_PURPOSE), 0, "", "w"),
    (TorchName("torch.load", needed_for=_PURPOSE), 0, "f", "r"),
    (TorchName("torch.distributed.FileStore", needed_for=_PURPOSE), 0, "file_name", "a"),
)
"""Each with the position and the keyword of its path, and the mode in which it opens that."""
