import torch

from teco.worker.jobs.capture import build_inputs


class Packing:
    """Takes one operator for each of ten columns, and one more, to build an input."""

    def get_input_tensors(self):
        self.input_tensors = []
        for _ in range(5):
            packed = torch.zeros(4)
            for column in range(10):
                packed += column
            self.input_tensors.append(packed)


def test_a_script_that_builds_its_inputs_slowly_keeps_those_that_are_whole():
    script = Packing()
    [note] = build_inputs(script, most_operators=30)
    assert [packed[0].item() for packed in script.input_tensors] == [45, 45]
    assert "first 2 inputs" in note
    assert (build_inputs(script), len(script.input_tensors)) == ([], 5)
