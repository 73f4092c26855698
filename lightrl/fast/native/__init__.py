"""From a recorded graph to machine code for a CPU, by way of plain C.

On small tensors torch's own compiler spends most of a run on calls, and half a minute on its headers before that.
Here pointwise operations are fused into loops, and any operation that is not known is left to torch.
"""
