from torch import nn

from fusion_backend.testing import check_fusion


class Lambda(nn.Module):
    """`function` takes the inputs, and then the layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def check(model, *inputs, others=(), **options):
    """Compares with eager, forbids torch and reference kernels, and returns the bound model."""
    return check_fusion(model.eval(), inputs, expect={}, other_inputs=others, **options)


def steps(fast):
    return [kernel.detail or kernel.kernel.partition(":")[0] for kernel in fast.report().kernels]


def kernels(fast):
    return [kernel.kernel.partition(":")[0] for kernel in fast.report().kernels]
