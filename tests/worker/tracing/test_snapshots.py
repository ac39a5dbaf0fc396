"""Large tensors are compared and varied piece by piece, so that a GPU has room for it."""

import torch

from teco.worker.inputs import builder
from teco.worker.tracing import effects


def test_a_change_is_found_in_any_piece(monkeypatch):
    monkeypatch.setattr(effects, "_COMPARED_BYTES", 16)
    storage = torch.zeros(11)
    view = storage[:10]
    snapshot = effects.Snapshot({"x": view, "empty": torch.empty(0)})
    assert not snapshot.changed()
    view[-1] = 1
    assert (list(snapshot.changed()), snapshot.changed_outside(view)) == (["x"], False)
    storage[-1] = 1
    assert snapshot.changed_outside(view)
    snapshot.restore({"x": view})
    assert not storage.any()


def test_a_replaced_storage_is_a_change():
    tensor = torch.zeros(4)
    snapshot = effects.Snapshot({"x": tensor})
    tensor.set_(torch.zeros(4))
    assert list(snapshot.changed()) == ["x"]


def test_every_piece_is_varied(monkeypatch):
    monkeypatch.setattr(builder, "_CHANGE_CHUNK", 4)
    tensor = torch.ones(11, dtype=torch.float16)
    builder._change_storage(tensor, lambda x: x * 2)
    assert (tensor == 2).all()
