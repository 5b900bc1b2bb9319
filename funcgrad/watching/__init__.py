"""`funcgrad.watch`: the gradients of a live run, and its first bad step."""
