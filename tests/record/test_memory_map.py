import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from funcgrad.record.memory_map import MemoryMap

SPANS = st.tuples(st.integers(0, 12), st.integers(0, 12)).map(sorted)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(SPANS, st.sampled_from([None, "change", 1, 2, 3])), max_size=8))
def test_it_agrees_with_a_value_for_each_entry(edits):
    flat, memory, plain = torch.zeros(12), MemoryMap(), [None] * 12
    for (start, stop), value in edits:
        if value == "change":
            memory.change(flat[start:stop], lambda old: -old)
            plain[start:stop] = [old and -old for old in plain[start:stop]]
        else:
            memory.set(flat[start:stop], value)
            plain[start:stop] = [value] * (stop - start)
    assert [next(iter(memory.get(entry)), None) for entry in flat] == plain


def test_it_keeps_no_tensor_alive():
    memory, tensor = MemoryMap(), torch.zeros(3)
    memory.set(tensor.data, 1)
    assert memory.get(tensor) == [1]
    del tensor
    assert not memory
