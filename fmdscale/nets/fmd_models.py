"""The FMD paper's networks. Parameters are named as in its authors' checkpoints."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval

from fmdscale.nets.layers import Conv, PreciseConv, UpConv

_NORM_EPSILON = 1e-4


class DnCnn(nn.Module):
    """Zhang, Zuo, Chen, Meng and Zhang 2017: 17 layers of 64 channels."""

    halo, multiple = 17, 1

    def __init__(self, residual: bool = True) -> None:
        super().__init__()
        self.residual = residual
        layers: list[nn.Module] = [PreciseConv(1, 64), nn.ReLU()]
        # At a frame's edge, the last layers undo the zero padding with huge activations that nearly cancel.
        for kind in [Conv] * 13 + [PreciseConv] * 2:
            layers += [kind(64, 64, bias=False), nn.BatchNorm2d(64, _NORM_EPSILON), nn.ReLU()]
        self.dncnn = nn.Sequential(*layers, PreciseConv(64, 1, bias=False))
        nn.init.zeros_(self.dncnn[-1].weight)  # type: ignore[arg-type]

    def forward(self, noisy: Tensor) -> Tensor:
        x, layers = noisy, [layer for layer in self.dncnn if not isinstance(layer, nn.ReLU | nn.Identity)]
        for layer, following in pairwise(layers):
            if isinstance(following, nn.BatchNorm2d):
                x = layer(x)
            else:
                x = layer.rectified(x) if isinstance(layer, Conv) else torch.relu_(layer(x))
        output: Tensor = layers[-1](x).float()
        return noisy - output if self.residual else output

    def fit_for_inference(self) -> None:
        for i in range(2, len(self.dncnn) - 1, 3):
            self.dncnn[i], self.dncnn[i + 1] = fuse_conv_bn_eval(self.dncnn[i], self.dncnn[i + 1]), nn.Identity()  # type: ignore[type-var, arg-type]


class Noise2Noise(nn.Module):
    """The five-level U-Net of Lehtinen et al. 2018."""

    halo, multiple = 160, 32

    def __init__(self, batch_norm: bool = False) -> None:
        super().__init__()
        widths = {"enc_conv0": (1, 48)} | {f"enc_conv{level}": (48, 48) for level in range(1, 7)}
        for level in range(5, 1, -1):
            widths |= {f"dec_conv{level}a": (96 if level == 5 else 144, 96), f"dec_conv{level}b": (96, 96)}
        widths |= {"dec_conv1a": (97, 64), "dec_conv1b": (64, 32)}
        for name, (inputs, outputs) in widths.items():
            conv = (PreciseConv if inputs == 1 else UpConv if name.endswith("a") else Conv)(inputs, outputs, bias=False)
            nn.init.kaiming_normal_(conv.weight, 0.1)
            self.add_module(name, conv)
        self.dec_conv1c = PreciseConv(32, 1, bias=False)
        self.norms = nn.ModuleDict(
            {name: nn.BatchNorm2d(widths[name][1], _NORM_EPSILON) for name in widths if batch_norm}
        )

    def _layer(self, name: str, *inputs: Tensor) -> Tensor:
        x = self.get_submodule(name)(*inputs)
        return functional.leaky_relu_(self.norms[name](x) if name in self.norms else x, 0.1)

    def forward(self, noisy: Tensor) -> Tensor:
        x, skips = self._layer("enc_conv0", noisy), [noisy]
        for level in range(1, 6):
            x = functional.max_pool2d(self._layer(f"enc_conv{level}", x), 2)
            skips.append(x)
        x = self._layer("enc_conv6", x)
        for level in range(5, 0, -1):
            x = self._layer(f"dec_conv{level}b", self._layer(f"dec_conv{level}a", x, skips[level - 1]))
        output: Tensor = self.dec_conv1c(x)
        return output

    def fit_for_inference(self) -> None:
        for name in list(self.norms):
            self.add_module(name, fuse_conv_bn_eval(self.get_submodule(name), self.norms.pop(name)))  # type: ignore[type-var, arg-type]
        for name, layer in list(self.named_children()):
            if isinstance(layer, UpConv):
                self.add_module(name, layer.split(48 if name == "dec_conv5a" else 96))
