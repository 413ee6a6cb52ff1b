"""MobileNetV2 as its paper gives it, with symmetric padding and so any image size."""

from torch import nn

# For each stage: the expansion, the channels, the number of blocks and the first one's stride.
STAGES = [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1)]
STAGES += [(6, 160, 3, 2), (6, 320, 1, 1)]


def _conv(inputs, outputs, kernel=1, stride=1, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs), nn.ReLU6(inplace=True)]


class _Block(nn.Sequential):
    def __init__(self, inputs, outputs, expansion, stride):
        wide = inputs * expansion
        widening = _conv(inputs, wide) if expansion > 1 else []
        super().__init__(*widening, *_conv(wide, wide, 3, stride, wide), *_conv(wide, outputs)[:2])
        self.is_residual = stride == 1 and inputs == outputs

    def forward(self, x):
        return x + super().forward(x) if self.is_residual else super().forward(x)


def mobilenet_v2(stages=STAGES, features=1280, classes=1000):
    layers, channels = _conv(3, 32, 3, 2), 32
    for expansion, outputs, count, stride in stages:
        for index in range(count):
            layers.append(_Block(channels, outputs, expansion, 1 if index else stride))
            channels = outputs
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(features, classes)]
    return nn.Sequential(*layers, *_conv(channels, features), *head)
