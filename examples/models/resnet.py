"""ResNets for 32x32 images: a 3x3 stem and no max-pool."""

from collections.abc import Sequence

from torch import Tensor, nn


def _conv_norm(inputs: int, outputs: int, size: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _conv_norm(inputs, outputs, 3, stride),
            nn.ReLU(inplace=True),
            _conv_norm(outputs, outputs, 3, 1),
        )
        self.shortcut = nn.Identity() if stride == 1 else _conv_norm(inputs, outputs, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return (self.branch(images) + self.shortcut(images)).relu_()


def _resnet(depths: Sequence[int], width: int, stem_stride: int, classes: int) -> nn.Sequential:
    """Each stage after the first halves the image and doubles the width."""
    layers: list[nn.Module] = [_conv_norm(3, width, 3, stem_stride), nn.ReLU(inplace=True)]
    for stage, depth in enumerate(depths):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            layers.append(BasicBlock(width, width * stride, stride))
            width *= stride
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


def resnet18(classes: int = 10, width: int = 64, stem_stride: int = 1) -> nn.Sequential:
    """11,173,962 parameters at the defaults."""
    return _resnet((2, 2, 2, 2), width, stem_stride, classes)


def resnet20(classes: int = 10, width: int = 16, stem_stride: int = 1) -> nn.Sequential:
    return _resnet((3, 3, 3), width, stem_stride, classes)


def resnet8(classes: int = 10, width: int = 16, stem_stride: int = 1) -> nn.Sequential:
    return _resnet((1, 1, 1), width, stem_stride, classes)
