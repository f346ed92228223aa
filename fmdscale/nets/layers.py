"""Convolution layers for networks that run partly in reduced precision."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Conv(nn.Conv2d):
    """A convolution in the precision of its weights, whatever its input's."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True, size: int = 3) -> None:
        super().__init__(inputs, outputs, size, padding=size // 2, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.to(self.weight.dtype))

    def rectified(self, x: Tensor) -> Tensor:
        """With a ReLU, which cuDNN can apply without a second pass over memory."""
        if x.is_cuda and not torch.is_grad_enabled() and self.weight.dtype == x.dtype == torch.float16:
            return torch.cudnn_convolution_relu(x, self.weight, self.bias, self.stride, (1, 1), self.dilation, 1)
        return torch.relu_(self(x))


class PreciseConv(Conv):
    """A convolution that stays in float32. It is for layers that see pixel values, which bfloat16 is too coarse for."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input)


class UpConv(Conv):
    """A U-Net's decoder step: double a coarse feature map in size, join it with a skip connection, and convolve."""

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(torch.cat([functional.interpolate(coarse, scale_factor=2), skip.to(coarse.dtype)], 1))

    def split(self, coarse_channels: int) -> nn.Module:
        return _SplitUpConv(self.weight[:, :coarse_channels], self.weight[:, coarse_channels:], self.bias)


class _SplitUpConv(nn.Module):
    """`UpConv` as a transposed convolution, which never builds the doubled map and needs 4/9 of the products."""

    def __init__(self, coarse: Tensor, skip: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        turned = coarse.flip(2, 3).transpose(0, 1)
        corners = [functional.pad(turned, (x, 1 - x, y, 1 - y)) for x in (0, 1) for y in (0, 1)]
        self.spare = -skip.shape[1] % 8  # tensor cores want channels in eights
        self.coarse = nn.Parameter(torch.stack(corners).sum(0), False)
        self.skip = nn.Parameter(functional.pad(skip, (0, 0, 0, 0, 0, self.spare)), False)
        self.bias = None if bias is None else nn.Parameter(bias, False)

    def forward(self, coarse: Tensor, skip: Tensor) -> Tensor:
        skip = skip.to(coarse.dtype)
        if self.spare:
            skip = functional.pad(skip.permute(0, 2, 3, 1), (0, self.spare)).permute(0, 3, 1, 2)
        doubled = functional.conv_transpose2d(coarse, self.coarse, stride=2, padding=1)
        return doubled.add_(functional.conv2d(skip, self.skip, self.bias, padding=1))
