import pytest
import torch


@pytest.fixture(params=["cuda"])  # the parameter lets `-k cuda` find the test
def cuda(request):
    if not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    return torch.device(request.param, 0)
