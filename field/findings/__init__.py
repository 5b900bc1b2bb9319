"""Scripts in plain PyTorch that confirm what the field cases found. None imports funcgrad."""
