"""The asking side of `torchdist status`. It imports no torch, which would take longer than the answer."""
