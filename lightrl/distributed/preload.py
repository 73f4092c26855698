"""Imported once by the fork server, so that every worker starts with the libraries loaded and shares their memory."""

import atexit
import gc
import os

import torch._dynamo  # noqa: F401 (the first optimiser would import it)

import lightrl.distributed.torchrl_transport
import lightrl.engine  # noqa: F401

gc.freeze()  # or each worker's collector would touch, and so copy, every page
atexit.register(os._exit, 0)  # the server has nothing to tidy, and unloading torch takes a second
