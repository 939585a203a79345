"""VGG for 32x32 images, with batch norm and a single linear layer."""

from torch import nn

DEPTHS = {16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}


def vgg(layers: int, classes: int, width: int = 64) -> nn.Sequential:
    model, inputs = nn.Sequential(), 3
    for depth, multiple in zip(DEPTHS[layers], (1, 2, 4, 8, 8), strict=True):
        for _ in range(depth):
            conv = nn.Conv2d(inputs, width * multiple, 3, padding=1, bias=False)
            inputs = conv.out_channels
            model.extend([conv, nn.BatchNorm2d(inputs), nn.ReLU(inplace=True)])
        model.append(nn.MaxPool2d(2))
    return model.extend([nn.Flatten(), nn.Linear(inputs, classes)])
