"""Time `gcn` of gpu_peers.py in PyTorch on two CPU threads, with its CSR matrix built beforehand."""

import statistics
import timeit

import torch

from scripts.benchmarks.gpu_peers import gcn

torch.manual_seed(0)
torch.set_num_threads(2)
torch.set_grad_enabled(False)
model, feed = gcn()
source, target = feed["edge_index"]
nodes = len(feed["x"])
share = 1 / torch.bincount(target, minlength=nodes)[target]
mean = torch.sparse_coo_tensor(torch.stack([target, source]), share, (nodes, nodes)).coalesce().to_sparse_csr()


def run() -> torch.Tensor:
    x = feed["x"]
    for layer in model.model:
        x = layer(mean @ x).relu()
    return x


torch.testing.assert_close(run(), model(*feed.values()), rtol=1e-4, atol=1e-4)
print(f"{statistics.median(timeit.repeat(run, number=1, repeat=9)) * 1e3:.0f} ms")
