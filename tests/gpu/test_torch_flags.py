"""PyTorch's process-wide flags are borrowed, whatever the program has set."""

from functools import partial

import pytest
import torch

from yoloship.model.backends.pytorch_gpu import exact_tuned_cudnn


@pytest.mark.parametrize("precision", ["tf32", "ieee"])
def test_cudnn_is_exact_inside_and_as_the_program_set_it_afterwards(precision, request):
    cudnn = torch.backends.cudnn

    def flags():
        return cudnn.conv.fp32_precision, cudnn.benchmark, cudnn.deterministic

    choose = partial(setattr, cudnn.conv, "fp32_precision")
    request.addfinalizer(partial(choose, cudnn.conv.fp32_precision))
    choose(precision)
    before = flags()

    with exact_tuned_cudnn():
        assert flags() == ("ieee", True, True)

    assert flags() == before
