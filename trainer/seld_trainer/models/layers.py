"""Layers that several networks share. Feature maps are (batch, channel, frame, bin)."""

from torch import Tensor, nn

from seld_trainer.shapes import Shapes

MULTI_ACCDOA_HEAD = {"head": ("track", "axis", "class")}  # the `classifier_head` of a network that ends in `Head`


class ConvPool(nn.Module):
    """3x3 convolution, batch norm, ReLU, and a max pool over (frames, bins)."""

    def __init__(self, in_channels: int, out_channels: int, pool: tuple[int, int], bias: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=bias)
        self.bn = nn.BatchNorm2d(out_channels)
        self.relu = nn.ReLU()
        self.pool = nn.MaxPool2d(pool)

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(self.relu(self.bn(self.conv(x))))


class Separable(nn.Module):
    """Depth-wise 3x3 and 5x5 convolutions in parallel, summed; then a 1x1 convolution, batch norm and ReLU."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.depthwise3 = nn.Conv2d(in_channels, in_channels, 3, padding=1, groups=in_channels, bias=False)
        self.depthwise5 = nn.Conv2d(in_channels, in_channels, 5, padding=2, groups=in_channels, bias=False)
        self.pointwise = make_conv_norm(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.pointwise(self.depthwise3(x) + self.depthwise5(x))


def make_conv_norm(
    in_channels: int,
    out_channels: int,
    kernel: int | tuple[int, int] = 3,
    stride: int | tuple[int, int] = 1,
    relu: bool = True,
) -> nn.Sequential:
    """Convolution, batch norm and ReLU, padded so that each size is divided by its stride, rounding up."""
    height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
    conv = nn.Conv2d(in_channels, out_channels, kernel, stride, (height // 2, width // 2), bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), *([nn.ReLU(inplace=True)] if relu else []))


def make_mlp(width: int, hidden: int, dropout: float = 0.0) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Dropout(dropout), nn.Linear(hidden, width))


class Head(nn.Linear):
    """The output layer, from (batch, step, width) to (batch, step, track, axis, class)."""

    def __init__(self, width: int, shapes: Shapes) -> None:
        super().__init__(width, shapes.tracks * shapes.axes * shapes.classes)
        self.output_shape = shapes.tracks, shapes.axes, shapes.classes

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).unflatten(-1, self.output_shape)
