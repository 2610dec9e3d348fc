"""The rival: Triton's Python backend runs this, beside TorchRec's quantized DLRM in TorchScript."""

from pathlib import Path
from typing import Any

import fbgemm_gpu  # noqa: F401 - it registers the operators.
import torch
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        torch.set_num_threads(1)
        self._model = torch.jit.load(Path(__file__).with_name("dlrm.pt"))

    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        with torch.inference_mode():
            for request in requests:
                names = ("dense_features", "values", "lengths")
                inputs = (torch.from_numpy(triton.get_input_tensor_by_name(request, name).as_numpy()) for name in names)
                responses.append(triton.InferenceResponse([triton.Tensor("output", self._model(*inputs).numpy())]))
        return responses
