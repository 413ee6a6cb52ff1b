from fusion_backend.testing import check_fusion


def check(model, *inputs, others=(), **options):
    """Compares with eager, forbids torch and reference kernels, and returns the bound model."""
    return check_fusion(model.eval(), inputs, expect={}, other_inputs=others, **options)


def steps(fast):
    return [kernel.detail or kernel.kernel.partition(":")[0] for kernel in fast.report().kernels]


def kernels(fast):
    return [kernel.kernel.partition(":")[0] for kernel in fast.report().kernels]
