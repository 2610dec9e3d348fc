"""All of the package that imports PyTorch or TorchRec."""
