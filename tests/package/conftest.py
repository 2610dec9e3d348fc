import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def pytorch_folder():
    """A LibTorch other than the toolchain's."""
    return next(Path(folder, "torch") for folder in sys.path if Path(folder, "torch/include").is_dir())


@pytest.fixture(scope="session")
def trained_dlrm(run, root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dlrm")
    run(sys.executable, root / "examples/train_dlrm.py", folder, cwd=folder)
    return folder
