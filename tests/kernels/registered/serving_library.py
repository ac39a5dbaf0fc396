"""Registers operators as a serving engine does: for CUDA alone, in a library that outlives the kernel's file."""

import torch

LIBRARY = torch.library.Library("serving", "FRAGMENT")


def direct_register_custom_op(op_name, op_func, mutates_args, fake_impl=None, dispatch_key="CUDA"):
    LIBRARY.define(op_name + torch.library.infer_schema(op_func, mutates_args=mutates_args))
    LIBRARY.impl(op_name, op_func, dispatch_key=dispatch_key)
    if fake_impl is not None:
        LIBRARY._register_fake(op_name, fake_impl)
