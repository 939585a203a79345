"""Several runs of `train.py` on one set of ranks, which take longer to start than a brief run."""

import gc
import json
import sys

import torch.distributed as dist

from options import parse_arguments
from train import join_ranks, train

if __name__ == "__main__":
    device = join_ranks()
    for words in json.loads(sys.argv[1]):
        train(parse_arguments(words), device)
        gc.collect()
    dist.destroy_process_group()
