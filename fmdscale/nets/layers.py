"""Convolutions that mix precisions."""

import torch
from torch import Tensor, nn


class Conv(nn.Conv2d):
    """A 3x3 convolution in the precision of its weights, whatever its input's."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.to(self.weight.dtype))

    def rectified(self, x: Tensor) -> Tensor:
        """With a ReLU, which cuDNN can apply without a second pass over memory."""
        if x.is_cuda and not torch.is_grad_enabled() and self.weight.dtype == x.dtype == torch.float16:
            return torch.cudnn_convolution_relu(x, self.weight, self.bias, self.stride, (1, 1), self.dilation, 1)
        return torch.relu_(self(x))


class PreciseConv(Conv):
    """One that stays in float32, since it needs more than 8 bits: bfloat16 cannot tell 8-bit counts apart."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input)
