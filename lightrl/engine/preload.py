"""Imported once by the fork server, so that every worker starts with the libraries loaded and shares their memory."""

import atexit
import gc
import os

import torch

import lightrl.distributed.torchrl_transport  # noqa: F401

torch.optim.SGD([torch.empty(0)])  # the first optimiser imports much of torch
gc.freeze()  # or each worker's collector would touch, and so copy, every page
atexit.register(os._exit, 0)  # the server has nothing to tidy, and unloading torch takes a second
