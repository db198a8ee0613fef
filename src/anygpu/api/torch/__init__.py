"""`from_torch`, and the backend for `torch.compile`."""

# Says what to install, if PyTorch is missing.
import anygpu.frontends.torch  # noqa: F401
