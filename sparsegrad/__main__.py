"""`python -m sparsegrad`: what is installed, and which code would run."""

import torch

from sparsegrad import __version__, _core, ops


def describe_cuda() -> str:
    if not torch.cuda.is_available():
        return "none, because PyTorch sees no GPU"
    device = torch.device("cuda", torch.cuda.current_device())
    if ops.for_device(device) is ops.pytorch:
        return "plain PyTorch, which is the default. SPARSEGRAD_CUDA=kernels turns our kernels on"
    ops.topk(torch.ones(1, device=device), 1).tolist()
    name = torch.cuda.get_device_name(device)
    return f"the CUDA kernels, because SPARSEGRAD_CUDA=kernels. They compile and run on {name}"


if __name__ == "__main__":
    print(f"sparsegrad {__version__}, PyTorch {torch.__version__}")
    print(f"CPU tensors: the C core, with {_core.isa()} on {_core.threads()} thread(s)")
    print(f"CUDA tensors: {describe_cuda()}")
