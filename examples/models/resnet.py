"""ResNet-18 for 32x32 images: a 3x3 stem and no max-pool."""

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


def resnet18(classes: int = 10, width: int = 64) -> nn.Sequential:
    """11,173,962 parameters at the defaults."""
    layers: list[nn.Module] = [_conv_norm(3, width, 3, 1), nn.ReLU(inplace=True)]
    channels = width
    for stride in (1, 2, 2, 2):
        layers.append(BasicBlock(channels, channels * stride, stride))
        channels *= stride
        layers.append(BasicBlock(channels, channels, 1))
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes)]
    return nn.Sequential(*layers, *head)
