import torch

LIB = torch.library.Library("demo", "FRAGMENT")


def register(name, fn):  # what vLLM's direct_register_custom_op does
    LIB.define(name + torch.library.infer_schema(fn, mutates_args=[]))
    LIB.impl(name, fn, "CompositeExplicitAutograd")
